"""Comparing a file's trunk with the original model, value by value. No stored hash is used."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, sha256_file
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf import dtypes
from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.encode import encode
from cmfjax.errors import InputError
from cmfjax.model import ModelConfig
from cmfjax.model.hf.checkpoint import Checkpoint
from cmfjax.model.nn import layout

_FRAME_SETTINGS = ("chat_template", "eos_token_ids", "bos_token_id")
_ROWS_LISTED = 8


@dataclass(frozen=True)
class Trunk:
    """All that decides what a backbone computes."""

    settings: Mapping[str, object]
    tensors: Mapping[str, Callable[[], np.ndarray]]
    files: list[Path]
    revision: str | None = None

    @classmethod
    def of(cls, file: cmf.CmfFile) -> "Trunk":
        header, sections = file.header, file.parts[0].sections
        masks = sections["masks"].tobytes() + sections["index"].tobytes()
        return cls(
            _settings(header["arch"], file.vocab, header.get("tokenizer_config") or {}, masks),
            {n: partial(file.dequantize, n) for n in file.tensors if _runs(n)},
            [part.path for part in file.parts],
        )

    @classmethod
    def open(cls, model: StrPath) -> "Trunk":
        """Of a hub id, a checkpoint folder or a `.cmf` file."""
        if Path(model).is_file() or str(model).endswith(".cmf"):
            return cls.of(cmf.open(model))
        source = Checkpoint.open(model)
        return cls(
            _settings(source.arch, source.tokenizer, source.tokenizer_config, b""),
            {name: tensor.read for name, tensor in source.tensors.items() if _runs(name)},
            sorted({tensor.file for tensor in source.tensors.values()}),
            source.revision,
        )

    def describe(self) -> Json:
        return {"revision": self.revision, "sha256": {p.name: sha256_file(p) for p in self.files}}


def _runs(name: str) -> bool:
    return is_trunk(name) and not layout.is_unused(name)


def _settings(arch: Json, tokenizer: bytes, frame: Json, masks: bytes) -> dict[str, object]:
    try:
        vocabulary = json.loads(tokenizer)
    except ValueError:
        vocabulary = tokenizer
    common = {"architecture": ModelConfig.from_arch(arch), "tokenizer": vocabulary, "masks": masks}
    return common | {key: frame.get(key) for key in _FRAME_SETTINGS}


def compare_trunk(
    file: cmf.CmfFile, original: Trunk, max_error: float = 0.0, progress: Progress = silent
) -> Json:
    """Each tensor must equal the original, or be what `convert` makes of it in the stored dtype.

    A tensor that another quantiser made is neither. It passes only if no row's relative error
    exceeds `max_error`.
    """
    ours = Trunk.of(file)
    problems = [
        f"its {name} differs from the original's"
        for name, value in ours.settings.items()
        if value != original.settings[name]
    ]
    problems += [f"{name} is missing" for name in original.tensors if name not in ours.tensors]
    problems += [f"{n} is not in the original" for n in ours.tensors if n not in original.tensors]
    common = [name for name in ours.tensors if name in original.tensors]
    matches: Counter[str] = Counter()
    errors: dict[str, float] = {}
    squared_error = squared_size = 0.0
    for done, name in enumerate(common, 1):
        progress("Comparing the trunk", done, len(common))
        stored, wanted = ours.tensors[name](), original.tensors[name]().astype(np.float32)
        if stored.shape != wanted.shape:
            problems.append(f"{name} has the shape {list(stored.shape)}, not {list(wanted.shape)}")
            continue
        sizes = _squared_rows(wanted)
        squared_size += sizes.sum()
        if np.array_equal(stored.view(np.uint32), wanted.view(np.uint32)):
            matches["exact"] += 1
            continue
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.nan_to_num(_squared_rows(stored - wanted), nan=np.inf, posinf=np.inf)
        squared_error += gaps.sum()
        by_row = np.sqrt(gaps / np.maximum(sizes, 1e-30))
        errors[name] = float(by_row.max())
        if _is_our_encoding(file, name, wanted):
            matches["reproduced"] += 1
        elif file.tensors[name].dtype != "f32" and 0 < errors[name] <= max_error:
            matches["within_max_error"] += 1
        else:
            problems.append(_describe_change(file, name, by_row))
    worst = max(errors, key=errors.__getitem__, default=None)
    return {
        "pass": not problems,
        "problems": problems,
        "tensors": len(ours.tensors),
        **{kind: matches[kind] for kind in ("exact", "reproduced", "within_max_error")},
        "dtypes": dict(Counter(file.tensors[name].dtype for name in ours.tensors)),
        "relative_error": math.sqrt(squared_error / max(squared_size, 1e-30)),
        "worst_row": worst and {"tensor": worst, "relative_error": errors[worst]},
        "max_error": max_error,
    }


def _squared_rows(values: np.ndarray) -> np.ndarray:
    rows = np.atleast_2d(values)
    return np.square(rows).reshape(len(rows), -1).sum(1, dtype=np.float64)


def _is_our_encoding(file: cmf.CmfFile, name: str, values: np.ndarray) -> bool:
    if file.tensors[name].dtype in dtypes.INTEGERS:
        return False
    try:
        return np.array_equal(encode(file.tensors[name].dtype, values), file.raw(name))
    except InputError:  # a dtype that only cortiq writes
        return False


def _describe_change(file: cmf.CmfFile, name: str, by_row: np.ndarray) -> str:
    dtype, changed = file.tensors[name].dtype, np.flatnonzero(by_row)
    if 0 < len(changed) <= _ROWS_LISTED and len(by_row) > 1:
        return f"{name} differs from the original in rows {changed.tolist()}"
    how = "" if dtype == "f32" else f", and is not its {dtype} encoding"
    return f"{name} differs from the original{how}; worst row error {by_row.max():.3g}"
