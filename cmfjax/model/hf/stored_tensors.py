"""A checkpoint's tensors under their CMF names, each read only when it is needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import ml_dtypes  # teaches NumPy, and so safetensors, about bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from cmfjax._io.files import Json
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.hf.chat_files import optional_json
from cmfjax.model.hf.tensor_names import FUSED, cmf_name, fused_rows
from cmfjax.model.nn.layout import EMBEDDING, HEAD

_DTYPES = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_DTYPES |= {"torch.float32": "f32", "torch.float16": "f16", "torch.bfloat16": "bf16"}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    part: tuple[int | slice, ...] = ()
    """Which expert and rows, if the stored tensor holds several matrices."""

    def read(self) -> np.ndarray:
        if self.file.suffix == ".bin":
            values = _unpickled(self.file)[self.key][self.part].detach().contiguous()
            bf16 = self.dtype == "bf16"
            return values.float().numpy().astype(ml_dtypes.bfloat16) if bf16 else values.numpy()
        # Reopened each time, so that pages of tensors already converted are let go.
        with safe_open(self.file, "numpy") as stored:
            return (
                stored.get_slice(self.key)[self.part] if self.part else stored.get_tensor(self.key)
            )


def list_tensors(folder: Path, arch: Json) -> dict[str, StoredTensor]:
    tensors = {}
    for file in _weight_files(folder):
        for key, (dtype, shape) in _listing(file).items():
            if dtype not in _DTYPES:
                raise UnsupportedError(f"{file}: tensor {key} has the unsupported dtype {dtype}")
            for name, tensor in _matrices(StoredTensor(file, key, _DTYPES[dtype], shape), arch):
                if name in tensors:
                    raise InputError(f"{file}: tensor {name} is stored twice")
                tensors[name] = tensor
    if arch["tie_word_embeddings"] and HEAD in tensors and EMBEDDING not in tensors:
        tensors[EMBEDDING] = tensors.pop(HEAD)
    return tensors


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
    if (name := cmf_name(stored.key)) is None:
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
