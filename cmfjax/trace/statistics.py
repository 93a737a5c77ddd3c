"""How two tensors of one length differ, gathered chunk by chunk in float64."""

import math
from dataclasses import dataclass

import numpy as np

from cmfjax._io.files import Json
from cmfjax.trace.aprt import TensorFile

_CHUNK = 1 << 16


@dataclass(frozen=True)
class Tolerance:
    """Values agree if |a - b| <= atol + rtol * |a|. NaN and infinity agree with themselves."""

    atol: float
    rtol: float


def compare_tensors(first: TensorFile, second: TensorFile, tolerance: Tolerance | None) -> Json:
    """Without a tolerance, values agree only if their bits do. Errors cover finite pairs only."""
    differing, finite_pairs, non_finite = 0, 0, np.zeros(2, np.int64)
    max_abs = max_rel = 0.0
    products, worst, worst_rank = np.zeros(4), None, (False, 0.0)
    pairs = zip(first.chunks(_CHUNK), second.chunks(_CHUNK), strict=True)
    for chunk, (stored_a, stored_b) in enumerate(pairs):
        with np.errstate(invalid="ignore"):
            raw_a, raw_b = stored_a.astype(np.float64), stored_b.astype(np.float64)
        finite = np.isfinite(raw_a) & np.isfinite(raw_b)
        a, b = np.where(finite, raw_a, 0), np.where(finite, raw_b, 0)
        error = np.abs(a - b)
        if tolerance is None:
            differs = stored_a.view(np.uint32) != stored_b.view(np.uint32)
        else:
            same_kind = (raw_a == raw_b) | (np.isnan(raw_a) & np.isnan(raw_b))
            differs = np.where(
                finite, error > tolerance.atol + tolerance.rtol * np.abs(a), ~same_kind
            )
        differing += int(differs.sum())
        finite_pairs += int(finite.sum())
        non_finite += [(~np.isfinite(raw_a)).sum(), (~np.isfinite(raw_b)).sum()]
        products += [a @ a, b @ b, a @ b, error @ error]
        max_abs = max(max_abs, float(error.max()))
        size = np.maximum(np.abs(a), np.abs(b))
        max_rel = max(max_rel, float((error / np.where(size == 0, 1, size)).max()))
        # An element that fails outranks any that passes, and a non-finite one outranks all.
        severity = (
            np.where(differs, np.where(finite, error, np.inf), -1) if differs.any() else error
        )
        at = int(severity.argmax())
        if (rank := (bool(differs[at]), float(severity[at]))) > worst_rank:
            worst_rank = rank
            worst = {"index": chunk * _CHUNK + at, "a": float(raw_a[at]), "b": float(raw_b[at])}
    aa, bb, ab, squared_error = products.tolist()
    return {
        "differing": differing,
        "max_abs": max_abs,
        "max_rel": max_rel,
        "rms": math.sqrt(squared_error / max(finite_pairs, 1)),
        "relative_rms": math.sqrt(squared_error / max(aa, bb)) if squared_error else 0.0,
        "cosine": ab / math.sqrt(aa * bb) if aa and bb else None,
        "non_finite_a": int(non_finite[0]),
        "non_finite_b": int(non_finite[1]),
        "worst": worst,
    }
