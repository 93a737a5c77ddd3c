"""Writing a `lora` record as the folder that peft's `save_pretrained` writes."""

import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from scipy.linalg import block_diag

from cmfjax import cmf
from cmfjax._io.files import Json, write_json
from cmfjax.cmf.kinds.lora import factor_names
from cmfjax.model.hf.families import spelling_of
from cmfjax.model.hf.tensor_names import exported_names


def write_peft(file: cmf.CmfFile, skill_id: str, folder: Path) -> None:
    provenance = file.header.get("provenance")
    source = provenance if isinstance(provenance, dict) else {}
    own = {f"{m['name']}.weight": m for m in file.skill(skill_id)["lora"]["modules"]}
    tensors, sizes = dict[str, np.ndarray](), {}
    for key, parts in exported_names(own, spelling_of(file.header["arch"])).items():
        name = key.removesuffix(".weight")
        name = name.replace("model.", "model.language_model.", bool(source.get("multimodal")))
        a, b, scale = _joined(file, skill_id, parts, own)
        tensors |= zip(factor_names(f"base_model.model.{name}"), (a, b), strict=True)
        sizes[name] = len(a), scale * len(a)
    rank, alpha = next(iter(sizes.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.get("source_model"),
        "revision": source.get("source_revision"),
        "target_modules": [*sizes],
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(name): r for name, (r, _) in sizes.items() if r != rank},
        "alpha_pattern": {re.escape(name): a for name, (_, a) in sizes.items() if a != alpha},
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _joined(
    file: cmf.CmfFile, skill_id: str, parts: list[str], modules: dict[str, Json]
) -> tuple[np.ndarray, np.ndarray, float]:
    """One pair of factors for matrices that lie one below another. Each keeps its own ranks."""
    scale, pairs = next(modules[part]["scale"] for part in parts if part in modules) or 1, []
    for part in parts:
        rows, columns = file.tensors[part].shape
        if (module := modules.get(part)) is None:
            pairs.append((np.zeros((0, columns), np.float32), np.zeros((rows, 0), np.float32)))
            continue
        a, b = map(file.dequantize, factor_names(f"skill.{skill_id}.{module['name']}"))
        pairs.append((a, b * np.float32(module["scale"] / scale)))
    return np.concatenate([a for a, _ in pairs]), block_diag(*(b for _, b in pairs)), scale
