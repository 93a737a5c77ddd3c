"""Reading a PEFT LoRA adapter, and storing it as a `lora` record."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, about bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, read_json_object, sha256_file
from cmfjax.cmf.kinds import lora
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.hf.tensor_names import FUSED, cmf_name, fused_rows
from cmfjax.skills.lora.record import Module, append_lora_skill

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Settings that are read, or that only say how the adapter was made. Any other must be switched off.
_UNDERSTOOD = {
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
    "init_lora_weights", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "lora_dropout", "base_model_name_or_path", "revision", "task_type",
    "inference_mode", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size",
    "eva_config", "runtime_config", "ensure_weight_tying",
}  # fmt: skip
# The others, such as PiSSA, OLoRA and LoftQ, also change the backbone's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    modules: dict[str, Module]
    base_model: str | None
    sha256: dict[str, str]

    @classmethod
    def read(cls, folder: StrPath) -> "Adapter":
        """Read what peft's `save_pretrained` wrote. What cannot be reproduced is refused."""
        folder = Path(folder)
        config = read_json_object(folder / _CONFIG)
        _refuse_unsupported(folder, config)
        modules = {}
        for name, factors in _read_factors(folder / _WEIGHTS).items():
            rank, alpha = (
                _setting_for(folder, config, name, *keys)
                for keys in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
            )
            a, b = factors.get("A"), factors.get("B")
            if a is None or b is None or not (0 < rank == a.shape[0] == b.shape[1]):
                raise InputError(
                    f"{folder}: {name} needs lora_A and lora_B of rank {rank}, as {_CONFIG} says"
                )
            scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
            modules[cmf_name(name) or name] = Module(a, b, scale)
        hashes = {name: sha256_file(folder / name) for name in (_CONFIG, _WEIGHTS)}
        return cls(folder, modules, config.get("base_model_name_or_path"), hashes)

    @property
    def nbytes(self) -> int:
        return sum(module.a.nbytes + module.b.nbytes for module in self.modules.values())

    def modules_for(self, file: cmf.CmfFile) -> dict[str, Module]:
        """Under the file's names, in which a fused matrix is several. Each must fit."""
        modules: dict[str, Module] = {}
        for name, module in self.modules.items():
            owner, _, leaf = name.rpartition(".")
            spans = {leaf: slice(None)}
            if leaf in FUSED:
                spans = fused_rows(leaf, len(module.b), file.header["arch"])
            modules |= {f"{owner}.{n}": replace(module, b=module.b[s]) for n, s in spans.items()}
        for name, module in modules.items():
            matrix, shape = file.tensors.get(f"{name}.weight"), (len(module.b), module.a.shape[1])
            if matrix is None or matrix.shape != shape:
                found = "no such matrix" if matrix is None else list(matrix.shape)
                raise InputError(
                    f"{self.folder} adapts {name} of shape {list(shape)}, and the model has "
                    f"{found}; the adapter was made for {self.base_model or 'another model'}"
                )
        return modules

    def describe(self) -> Json:
        return {
            "base_model": self.base_model,
            "sha256": self.sha256,
            "modules": len(self.modules),
            "ranks": sorted({len(module.a) for module in self.modules.values()}),
        }


def _refuse_unsupported(folder: Path, config: Json) -> None:
    if config.get("peft_type") != "LORA":
        raise UnsupportedError(f"{folder}: peft_type is {config.get('peft_type')!r}, not LORA")
    for key in sorted(config.keys() - _UNDERSTOOD):
        if not key.startswith("unsloth_") and config[key] and config[key] != "none":
            raise UnsupportedError(f"{folder}: {key} = {config[key]!r:.60} is not supported")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"{folder}: init_lora_weights = {start!r:.40} changes the backbone; save the adapter "
            "as plain LoRA, with peft's path_initial_model_for_weight_conversion"
        )


def _read_factors(path: Path) -> dict[str, dict[str, np.ndarray]]:
    if not path.is_file():
        raise InputError(f"{path} is missing; only safetensors adapters can be read")
    factors: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    try:
        with safe_open(path, "numpy") as stored:
            for key in stored.keys():  # noqa: SIM118
                match = _FACTOR.fullmatch(key)
                module = (match and cmf_name(match[1])) or ""
                is_fused = module.rpartition(".")[2] in FUSED
                if not match or not (is_fused or lora.MODULE.fullmatch(module)):
                    raise UnsupportedError(
                        f"{path}: the tensor {key} is not supported; only attention and FFN "
                        "projections can be adapted"
                    )
                values = stored.get_tensor(key).astype(np.float32)
                if values.ndim != 2 or not np.isfinite(values).all():
                    raise InputError(f"{path}: {key} is not a matrix of finite numbers")
                factors[match[1]][match[2]] = values
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from None
    if not factors:
        raise InputError(f"{path} holds no tensors")
    return factors


def _setting_for(folder: Path, config: Json, module: str, default: str, patterns: str) -> float:
    """The value of the first pattern that matches whole trailing parts of the module's name."""
    try:
        listed = (config.get(patterns) or {}).items()
        matching = (value for key, value in listed if re.fullmatch(rf"(?:.*\.)?(?:{key})", module))
        value = next(matching, config.get(default))
    except (AttributeError, re.error):
        raise InputError(f"{folder}: {patterns} must map regular expressions to numbers") from None
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(f"{folder}: {default} for {module} must be a number, not {value!r:.40}")
    return value


def append_adapter(
    path: StrPath, skill_id: str, adapter: Adapter, contract: str, origin: Mapping[str, object]
) -> None:
    """Append `adapter` to a genome as a skill in quarantine."""
    origin = {**origin, "adapter_sha256": adapter.sha256}
    append_lora_skill(path, skill_id, adapter.modules_for(cmf.open(path)), contract, origin)
