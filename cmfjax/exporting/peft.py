"""Writing a `lora` record as the folder that peft's `save_pretrained` writes."""

import re
from pathlib import Path

from safetensors.numpy import save_file

from cmfjax import cmf
from cmfjax._io.files import write_json
from cmfjax.cmf.kinds.lora import factor_names


def write_peft(file: cmf.CmfFile, skill_id: str, folder: Path) -> None:
    modules, provenance = file.skill(skill_id)["lora"]["modules"], file.header.get("provenance")
    source = provenance if isinstance(provenance, dict) else {}
    sizes = {m["name"]: (m["rank"], m["scale"] * m["rank"]) for m in modules}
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
    leaves = [leaf for name in sizes for leaf in factor_names(name)]
    tensors = {f"base_model.model.{n}": file.dequantize(f"skill.{skill_id}.{n}") for n in leaves}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
