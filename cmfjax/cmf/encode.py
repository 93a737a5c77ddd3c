"""Float values to payload bytes."""

from collections.abc import Callable

import numpy as np

from cmfjax.cmf import dtypes
from cmfjax.cmf.decode import ladder
from cmfjax.cmf.dtypes import GROUP
from cmfjax.cmf.hashing import as_bytes
from cmfjax.errors import InputError

_SMALLEST_SCALE = np.float16(2.0**-14)
# A ladder that spans more octaves than this would have rungs too coarse for the large groups.
_LADDER_OCTAVES = 12
# Around the scale that just fits a group. A smaller one often wins, by using the level -8.
_RUNGS_TRIED = (0, -1, -2, -3, -4, 1)


def _scales(magnitudes: np.ndarray) -> np.ndarray:
    scales = np.maximum(magnitudes.astype("<f2"), _SMALLEST_SCALE)
    if not np.isfinite(scales).all():
        raise InputError("its values are too large for 16-bit scales; use bf16 or f32")
    return scales


def _round(values: np.ndarray, scales: np.ndarray, low: int, high: int) -> np.ndarray:
    ratios = values / scales.astype(np.float32)[..., None]
    return np.clip(np.rint(ratios, out=ratios), low, high, out=ratios).astype(np.int8)


def _nibbles(groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
    codes = (_round(groups, scales, -8, 7) + 8).view(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _q8_row(values: np.ndarray) -> list[np.ndarray]:
    scales = _scales(np.abs(values).max(axis=1) / 127)
    return [_round(values, scales, -127, 127), scales]


def _q8_2f(values: np.ndarray) -> list[np.ndarray]:
    columns = _scales(np.sqrt(np.square(values).mean(axis=0, dtype=np.float64)))
    return [*_q8_row(values / columns.astype(np.float32)), columns]


def _q4_block(values: np.ndarray) -> list[np.ndarray]:
    groups = np.pad(values.reshape(-1), (0, -values.size % GROUP)).reshape(-1, GROUP)
    scales = _scales(np.abs(groups).max(axis=1) / 7)
    return [_nibbles(groups, scales), scales]


def _q4_tiled(values: np.ndarray) -> list[np.ndarray]:
    nibbles, scales = _q4_block(values)
    return [np.concatenate([scales[:, None].view(np.uint8), nibbles], axis=1)]


def _q4tp(values: np.ndarray) -> list[np.ndarray]:
    groups = values.reshape(len(values), -1, GROUP)
    wanted = np.log2(np.maximum(np.abs(groups).max(axis=2) / 7, 2.0**-60))
    high = wanted.max(axis=1)
    # Any scale stores a group of zeros, so such groups do not stretch the ladder.
    lowest = np.where(groups.any(axis=2), wanted, high[:, None]).min(axis=1)
    low = np.maximum(lowest, high - _LADDER_OCTAVES).astype("<f2")
    step = (np.maximum(high - low, 0) / 31).astype("<f2")
    rung = (wanted - low[:, None]) / np.maximum(step.astype(np.float32), 1e-9)[:, None]
    rungs, nearest = ladder(low, step), np.rint(np.clip(rung, 0, 31)).astype(np.intp)

    def squared_error(codes: np.ndarray) -> np.ndarray:
        scales = np.take_along_axis(rungs, codes, axis=1)
        return np.square(_round(groups, scales, -8, 7) * scales[..., None] - groups).sum(2)

    candidates = np.stack([np.clip(nearest + offset, 0, 31) for offset in _RUNGS_TRIED])
    best = np.argmin([squared_error(codes) for codes in candidates], axis=0)
    codes = np.take_along_axis(candidates, best[None], axis=0)[0].astype(np.uint8)
    scales = np.take_along_axis(rungs, codes.astype(np.intp), axis=1)
    bits = np.unpackbits(codes[..., None], axis=-1, count=5, bitorder="little")
    packed_codes = np.packbits(bits.reshape(len(values), -1), axis=1, bitorder="little")
    return [_nibbles(groups, scales), np.stack([low, step], axis=1), packed_codes]


_QUANTISERS: dict[str, Callable[[np.ndarray], list[np.ndarray]]] = {
    "q8_row": _q8_row,
    "q8_2f": _q8_2f,
    "q4_block": _q4_block,
    "q4_tiled": _q4_tiled,
    "q4tp": _q4tp,
}
WRITABLE = (*dtypes.PLAIN, *_QUANTISERS)


def encode(dtype: str, values: np.ndarray) -> np.ndarray:
    """The uint8 payload that stores `values` as `dtype`."""
    if dtype not in WRITABLE:
        raise InputError(f"cannot write the dtype {dtype}; choose one of {', '.join(WRITABLE)}")
    if not dtypes.fits(dtype, values.shape):
        raise InputError(f"{dtype} cannot hold the shape {list(values.shape)}")
    with np.errstate(over="ignore"):
        if dtype in dtypes.PLAIN:
            stored = values.astype(dtypes.PLAIN[dtype], copy=False)
            if dtype == "f16" and (np.isinf(stored) & np.isfinite(values)).any():
                raise InputError("its values are too large for f16; use bf16 or f32")
            return as_bytes(stored)
        values = values.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise InputError(f"it holds NaN or infinity, which {dtype} cannot store")
        return np.concatenate([as_bytes(part) for part in _QUANTISERS[dtype](values)])
