"""Sealing a Hugging Face checkpoint as a CMF genome."""

import math
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import cmfjax
from cmfjax import cmf
from cmfjax._io.files import StrPath, refuse_existing
from cmfjax._io.progress import Progress, silent
from cmfjax._io.validation import check
from cmfjax.cmf import dtypes, schema
from cmfjax.errors import InputError, naming
from cmfjax.model.hf.checkpoint import Checkpoint
from cmfjax.model.nn import layout
from cmfjax.model.nn.config import ModelConfig

_QUANT_TYPES = {
    "f32": "F32",
    "f16": "F16",
    "bf16": "BF16",
    "q8_row": "Q8_ROW",
    "q8_2f": "Q8_2F",
    "q4_block": "Q4_BLOCK",
    "q4_tiled": "Q4_BLOCK",
    "q4tp": "Q4_BLOCK",
}
_ALIASES = {"q8": "q8_row", "q4": "q4_block", "q4t": "q4_tiled"}
_GATES = ("mlp.gate.weight", "shared_expert_gate.weight", "in_proj_a.weight", "in_proj_b.weight")


def convert(
    model: StrPath,
    output: StrPath,
    quant: str = "auto",
    *,
    overwrite: bool = False,
    progress: Progress = silent,
) -> None:
    """Write `model`, a hub id or a folder, as a sealed genome. Memory follows one tensor.

    Args:
        quant: `f32`, `f16`, `bf16`, `q8_row` (`q8`), `q8_2f`, `q4_block` (`q4`), `q4_tiled`
            (`q4t`) or `q4tp`. `auto` keeps each tensor's own dtype, which loses nothing.
    """
    quant = _ALIASES.get(quant.lower(), quant.lower())
    if quant != "auto" and quant not in _QUANT_TYPES:
        raise InputError(f"unknown quant {quant!r}; choose auto, {', '.join(_QUANT_TYPES)}")
    refuse_existing(
        output, overwrite, [model, *Path(model).glob("*.safetensors"), *Path(model).glob("*.json")]
    )
    source = Checkpoint.open(model)
    if fault := source.frames.template_fault:
        remedy = "correct it and convert again, or run the file with --frame cmf-im-v1 or raw"
        warnings.warn(f"{model}: {fault}; {remedy}", stacklevel=2)
    stored = {name: tensor for name, tensor in source.tensors.items() if not layout.is_unused(name)}
    commonest = Counter(tensor.dtype for tensor in stored.values()).most_common(1) or [("f32", 0)]
    encoding = commonest[0][0] if quant == "auto" else quant
    header = {
        "arch": source.arch,
        "quant_type": _QUANT_TYPES[encoding],
        "provenance": {
            "tool": f"cmfjax {cmfjax.__version__}",
            "source_model": source.name,
            "source_revision": source.revision,
            "rope_scaling": source.rope_settings,
            "chat": source.frames.extras,
            "generation": source.generation,
        }
        | ({"multimodal": True} if source.is_multimodal else {}),
        "tokenizer_config": source.tokenizer_config,
    }
    with naming(model):
        check(schema.Header, header | {"version": 2}, "config")
        shapes = {name: tensor.shape for name, tensor in stored.items()}
        layout.check_tensors(ModelConfig.from_arch(source.arch), shapes)

    def pending(index: int, name: str) -> cmf.Tensor:
        def read() -> np.ndarray:
            progress("Converting", index + 1, len(stored))
            return stored[name].read()

        dtype = stored[name].dtype if quant == "auto" else _storage(name, shapes[name], quant)
        return cmf.Tensor(name, dtype, read)

    tensors = [pending(*pair) for pair in enumerate(sorted(stored, key=_natural_order))]
    if source.sentencepiece:
        data = np.frombuffer(source.sentencepiece, np.uint8)
        tensors.append(cmf.Tensor(layout.SENTENCEPIECE, "u8", data))
    cmf.write(
        output,
        header,
        tensors,
        vocab=source.tokenizer,
        genome_id=source.name.rpartition("/")[2] or "model",
        encoding=encoding,
        overwrite=overwrite,
    )


def _storage(name: str, shape: tuple[int, ...], quant: str) -> str:
    """Vectors, tiny tensors, routers and rates of decay are too sensitive to quantise."""
    if quant in dtypes.FLOATS:
        return quant
    if len(shape) != 2 or math.prod(shape) < dtypes.GROUP or name.endswith(_GATES):
        return "f16"
    return quant if quant.startswith("q8") or shape[1] % dtypes.GROUP == 0 else "q8_row"


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
