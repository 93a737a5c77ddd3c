"""A checkpoint's tensors under their CMF names, each read only when it is needed."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import ml_dtypes  # teaches NumPy, and so safetensors, about bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from cmfjax._io.files import Json
from cmfjax._numeric.integers import ceil_div
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.hf.chat_files import optional_json
from cmfjax.model.hf.tensor_names import (
    ALL_LAYERS,
    EVERY_LAYER,
    FUSED,
    TOKEN_TABLE,
    cmf_name,
    fused_rows,
)
from cmfjax.model.nn.layout import EMBEDDING, HEAD

_DTYPES = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_DTYPES |= {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}
_FP8, _SCALES = "F8_E4M3", ("_scale_inv", "_scale")
# Activations stay unrounded here, so nothing reads these.
_ACTIVATION_SCALES = (".activation_scale", ".input_scale")
_KEYS_OR_VALUES = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    part: tuple[int | slice, ...] = ()
    """Which expert, rows or columns, if the stored tensor holds several matrices."""
    scales: "StoredTensor | None" = None
    """For 8-bit floats: one for the whole, or for each row or block."""
    block: tuple[int, ...] = ()

    def read(self) -> np.ndarray:
        if self.scales is not None:
            return _widened(self, self.scales.read())[self.part]
        if self.file.suffix == ".bin":
            values = _unpickled(self.file)[self.key][self.part].detach().contiguous()
            bf16 = self.dtype == "bf16"
            return values.float().numpy().astype(ml_dtypes.bfloat16) if bf16 else values.numpy()
        # Reopened each time, so that pages of tensors already converted are let go.
        with safe_open(self.file, "numpy") as stored:
            return (
                stored.get_slice(self.key)[self.part] if self.part else stored.get_tensor(self.key)
            )


def list_tensors(folder: Path, arch: Json, block: Sequence[int]) -> dict[str, StoredTensor]:
    """`block` is the size of the blocks that share a scale, if the weights are 8-bit floats."""
    tensors = {}
    for stored in _with_scales(_weight_files(folder), tuple(block)):
        for name, tensor in _matrices(stored, arch):
            if name in tensors:
                raise InputError(f"{stored.file}: tensor {name} is stored twice")
            tensors[name] = tensor
    if arch["tie_word_embeddings"] and HEAD in tensors and EMBEDDING not in tensors:
        tensors[EMBEDDING] = tensors.pop(HEAD)
    return tensors


def _with_scales(files: Sequence[Path], block: tuple[int, ...]) -> Iterator[StoredTensor]:
    listed = {
        key: StoredTensor(file, key, _DTYPES.get(dtype, dtype), shape)
        for file in files
        for key, (dtype, shape) in _listing(file).items()
    }
    scales = {key + end for key, own in listed.items() if own.dtype == _FP8 for end in _SCALES}
    for key, stored in listed.items():
        if key in scales or key.endswith(_ACTIVATION_SCALES) or cmf_name(key) is None:
            continue
        if stored.dtype == _FP8:
            if (own := next((listed[key + e] for e in _SCALES if key + e in listed), None)) is None:
                raise InputError(f"{stored.file}: the FP8 tensor {key} has no scale")
            stored = replace(stored, dtype="f32", scales=own, block=block)
        for tensor in filter(None, (stored, stored.scales)):
            if tensor.dtype not in _DTYPES.values():
                raise UnsupportedError(
                    f"{tensor.file}: tensor {tensor.key} has the unsupported dtype {tensor.dtype}"
                )
        yield stored


def _widened(stored: StoredTensor, scales: np.ndarray) -> np.ndarray:
    """safetensors has checked the file, but cannot give NumPy this type."""
    data = np.memmap(stored.file, np.uint8, "r")
    body = 8 + int.from_bytes(data[:8].tobytes(), "little")
    entry = json.loads(data[8:body].tobytes())[stored.key]
    values = data[body:][slice(*entry["data_offsets"])].view(ml_dtypes.float8_e4m3fn)
    values = np.asarray(values, np.float32).reshape(entry["shape"])
    scales = scales.astype(np.float32).reshape(scales.shape + (1,) * (values.ndim - scales.ndim))
    for axis, size in zip((-2, -1), stored.block, strict=True):
        if scales.shape[axis] not in (1, length := values.shape[axis]):
            if scales.shape[axis] != ceil_div(length, size):
                raise InputError(f"{stored.file}: the scales of {stored.key} do not fit its blocks")
            scales = scales.take(np.arange(length) // size, axis)
    return values * scales


def float_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Under the checkpoint's own names."""
    return {
        key: StoredTensor(file, key, _DTYPES[dtype], shape)
        for file in _weight_files(folder)
        for key, (dtype, shape) in _listing(file).items()
        if dtype in _DTYPES
    }


def _weight_files(folder: Path) -> list[Path]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        shards = optional_json(folder / f"{whole}.index.json").get("weight_map", {}).values()
        files = [folder / Path(name).name for name in sorted(set(shards))]
        if (folder / whole).is_file() and not (files and all(map(Path.is_file, files))):
            return [folder / whole]
        if files:
            return files
    return [folder / "model.safetensors"]


def _listing(file: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    if not file.is_file():
        raise InputError(f"{file} is missing; weights must be safetensors or pytorch_model.bin")
    if file.suffix == ".bin":
        return {key: (str(t.dtype), tuple(t.shape)) for key, t in _unpickled(file).items()}
    try:
        with safe_open(file, "numpy") as stored:
            slices = {key: stored.get_slice(key) for key in stored.keys()}  # noqa: SIM118
            return {key: (s.get_dtype(), tuple(s.get_shape())) for key, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is not a whole safetensors file: {error}") from None


def _unpickled(file: Path) -> dict[str, Any]:
    return _load_once(file, file.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _load_once(file: Path, modified: int) -> dict[str, Any]:
    try:
        return import_module("torch").load(file, "cpu", weights_only=True, mmap=True)
    except ImportError:
        raise InputError(f"{file} is not safetensors; install torch to read it") from None
    except Exception as error:  # torch passes on whatever unpickling raises
        raise InputError(f"{file} cannot be read as safetensors or by torch: {error}") from None


def _matrices(stored: StoredTensor, arch: Json) -> Iterator[tuple[str, StoredTensor]]:
    """A fused projection or a bank of experts becomes one tensor for each matrix."""
    name, layers = cmf_name(stored.key) or "", range(arch["num_layers"])
    if name in ALL_LAYERS or name == f"model.{EVERY_LAYER}":
        yield from (_of_layer(name, stored, index, len(layers)) for index in layers)
        return
    # Layers that borrow keys and values may still come with weights for them.
    lent = _KEYS_OR_VALUES.match(name)
    if lent and int(lent[1]) >= len(layers) - arch.get("num_kv_shared_layers", 0):
        return
    owner, _, leaf = name.removesuffix(".weight").rpartition(".")
    is_bank = owner.endswith(".mlp.experts") and len(stored.shape) == 3
    if not is_bank and not (leaf in FUSED and len(stored.shape) == 2):
        yield name, stored
        return
    rows, columns = stored.shape[-2:]
    spans = fused_rows(leaf, rows, arch) if leaf in FUSED else {leaf: slice(0, rows)}
    experts = {f"{owner}.{e}": (e,) for e in range(stored.shape[0])} if is_bank else {owner: ()}
    for prefix, expert in experts.items():
        for matrix, span in spans.items():
            part = replace(stored, shape=(span.stop - span.start, columns), part=(*expert, span))
            yield f"{prefix}.{matrix}.weight", part


def _of_layer(name: str, stored: StoredTensor, index: int, count: int) -> tuple[str, StoredTensor]:
    if name not in ALL_LAYERS or len(stored.shape) != 2:
        return f"model.layers.{index}.{ALL_LAYERS.get(name, EVERY_LAYER)}", stored
    axis, shape = int(name == TOKEN_TABLE), [*stored.shape]
    width = shape[axis] = shape[axis] // count
    part = (*[slice(None)] * axis, slice(index * width, (index + 1) * width))
    return f"model.layers.{index}.{ALL_LAYERS[name]}", replace(stored, shape=(*shape,), part=part)
