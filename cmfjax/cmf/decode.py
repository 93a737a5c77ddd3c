"""Payload bytes to float32 values, for every dtype with a known layout."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cmfjax._numeric.integers import ceil_div
from cmfjax.cmf import dtypes
from cmfjax.cmf.dtypes import GROUP
from cmfjax.errors import FormatError, UnsupportedError

_VBIT_WIDTHS = (3, 4, 5, 6, 8)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
# A low-rank payload is tiny whatever shape it claims, so its size cannot vouch for the shape.
MAX_LOW_RANK_EXPANSION = 1 << 12


class Cursor:
    """Takes consecutive typed arrays off a payload."""

    def __init__(self, payload: np.ndarray) -> None:
        self.rest = payload

    def take(self, dtype: Any, *shape: int) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self.rest):
            raise FormatError("its bytes end early")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken.view(dtype).reshape(shape)

    def scales(self, *shape: int) -> np.ndarray:
        return self.take("<f2", *shape).astype(np.float32)

    def signs(self, *shape: int) -> np.ndarray:
        return _signs(self.take("u1", math.prod(shape) // 8)).reshape(shape)


def _signs(packed: np.ndarray) -> np.ndarray:
    return np.unpackbits(packed, axis=-1, bitorder="little").astype(np.float32) * 2 - 1


def _fields(packed: np.ndarray, bits: int) -> np.ndarray:
    """Split the last axis into `bits`-wide fields, low bits first."""
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))


def ladder(low: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Each row's 32 scales. The format multiplies them up one by one, in float32."""
    # With AVX-512, NumPy's float32 exp2 can be a bit off, and the products multiply that error.
    factors = np.repeat(np.exp2(step, dtype=np.float64)[:, None], 32, axis=1)
    factors[:, 0] = np.exp2(low, dtype=np.float64)
    return np.cumprod(factors.astype(np.float32), axis=1)


def _ladder_codes(data: Cursor, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    groups = columns // GROUP
    low, step = data.take("<f2", rows, 2).T
    packed = data.take("u1", rows, dtypes.ladder_code_bytes(columns))
    bits = np.unpackbits(packed, axis=1, count=5 * groups, bitorder="little")
    codes = np.packbits(bits.reshape(rows, groups, 5), axis=-1, bitorder="little")[..., 0]
    return ladder(low, step), codes.astype(np.intp)


def int8_parts(
    dtype: str, shape: tuple[int, ...], data: Cursor
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The values, row scales and column scales of a `q8_row` or `q8_2f` matrix."""
    values, rows = data.take("i1", *shape), data.scales(shape[0])
    return values, rows, data.scales(shape[1]) if dtype == "q8_2f" else None


def int4_parts(dtype: str, shape: tuple[int, ...], data: Cursor) -> tuple[np.ndarray, np.ndarray]:
    """The packed nibbles `[groups, 16]` and scales `[groups]` of any 4-bit integer dtype."""
    groups = ceil_div(math.prod(shape), GROUP)
    if dtype == "q4_tiled":
        tiles = data.take([("scale", "<f2"), ("nibbles", "u1", 16)], groups)
        return tiles["nibbles"], tiles["scale"].astype(np.float32)
    nibbles = data.take("u1", groups, 16)
    if dtype == "q4_block":
        return nibbles, data.scales(groups)
    rungs, codes = _ladder_codes(data, *shape)
    return nibbles, np.take_along_axis(rungs, codes, axis=1).reshape(-1)


def _int8(dtype: str, data: Cursor, *shape: int) -> np.ndarray:
    values, rows, columns = int8_parts(dtype, shape, data)
    scaled = values * rows[:, None]
    return scaled if columns is None else scaled * columns


def _int4(dtype: str, data: Cursor, *shape: int) -> np.ndarray:
    nibbles, scales = int4_parts(dtype, shape, data)
    values = (_fields(nibbles, 4).view(np.int8) - 8) * scales[:, None]
    return values.reshape(-1)[: math.prod(shape)]


def _q2tp(data: Cursor, rows: int, columns: int) -> np.ndarray:
    fields = _fields(data.take("u1", rows, columns // GROUP, 8), 2)
    rungs, codes = _ladder_codes(data, rows, columns)
    scales = np.take_along_axis(np.pad(rungs, ((0, 0), (1, 0))), codes, axis=1)
    return (fields.astype(np.float32) - 1.5) * scales[..., None]


def _vbit(has_offsets: bool, data: Cursor, rows: int, columns: int) -> np.ndarray:
    widths = data.take("u1", rows)
    if not np.isin(widths, _VBIT_WIDTHS).all():
        raise FormatError(f"a row width is not one of {_VBIT_WIDTHS}")
    scales = data.scales(rows, columns // GROUP, 1)
    offsets = np.concatenate([[0], np.cumsum(widths.astype(np.int64) * (columns // 8))])
    if has_offsets and not np.array_equal(data.take("<u4", rows + 1), offsets):
        raise FormatError("its row offsets disagree with its row widths")
    packed = data.take("u1", int(offsets[-1]))
    values = np.empty((rows, columns), np.float32)
    for width in map(int, np.unique(widths)):
        chosen = widths == width
        row_bytes = np.lib.stride_tricks.sliding_window_view(packed, width * columns // 8)
        bits = np.unpackbits(row_bytes[offsets[:-1][chosen]], axis=1).reshape(-1, columns, width)
        codes = np.packbits(bits, axis=-1)[..., 0] >> 8 - width
        values[chosen] = codes.astype(np.float32) - (2 ** (width - 1) - 1)
    return values.reshape(rows, -1, GROUP) * scales


def _q1(data: Cursor, rows: int, columns: int) -> np.ndarray:
    tiles = data.take([("scale", "<f2"), ("signs", "u1", 4)], rows * columns // GROUP)
    return _signs(tiles["signs"]) * tiles["scale"].astype(np.float32)[:, None]


def _q1s(data: Cursor, rows: int, columns: int) -> np.ndarray:
    values = _q1(data, rows, columns).reshape(-1)
    outliers = data.take([("index", "<u4"), ("value", "<f2")], int(data.take("<u4", 1)[0]))
    if (outliers["index"] >= len(values)).any():
        raise FormatError("an outlier lies outside the matrix")
    values[outliers["index"]] = outliers["value"]
    return values


def _q1t(data: Cursor, rows: int, columns: int) -> np.ndarray:
    tiles = data.take([("scale", "<f2"), ("digits", "u1", 7)], rows * columns // GROUP)
    position = np.arange(GROUP)
    digits = tiles["digits"][:, position // 5] // (3 ** (position % 5)).astype(np.uint8) % 3
    values = np.array([0, 1, -1], np.float32)[digits] * tiles["scale"].astype(np.float32)[:, None]
    starts = data.take("<u4", rows + 1).astype(np.int64)
    outliers = data.take([("column", "<u2"), ("value", "<f2")], int(starts[-1]))[starts[0] :]
    if (np.diff(starts) < 0).any() or (outliers["column"].astype(np.int64) >= columns).any():
        raise FormatError("an outlier lies outside the matrix")
    values = values.reshape(rows, columns)
    values[np.repeat(np.arange(rows), np.diff(starts)), outliers["column"]] = outliers["value"]
    return values


def _q1g(data: Cursor, rows: int, columns: int) -> np.ndarray:
    groups = rows * columns // 128
    return data.signs(groups, 128) * data.scales(groups, 1)


def _mxfp4(data: Cursor, rows: int, columns: int) -> np.ndarray:
    groups = rows * columns // GROUP
    codes = _fields(data.take("u1", groups, 16), 4)
    exponents = data.take("u1", groups, 1).astype(np.int32)
    values = np.ldexp(np.concatenate([_E2M1, -_E2M1])[codes], exponents - 127)
    return np.where(exponents == 255, np.float32("nan"), values)


def _blr(data: Cursor, rows: int, columns: int) -> np.ndarray:
    if rows * columns > MAX_LOW_RANK_EXPANSION * len(data.rest):
        raise FormatError(f"it claims over {MAX_LOW_RANK_EXPANSION} values for each stored byte")
    tag, version, paths, _ = data.take("u1", 4).tolist()
    rank, *shape = data.take("<u4", 3).tolist()
    valid_rank = rank % 8 == 0 and 8 <= rank <= min(rows, columns)
    if (tag, version, shape) != (0x4C, 1, [rows, columns]) or paths not in (1, 2) or not valid_rank:
        raise FormatError("its low-rank preamble is invalid")
    values = np.zeros((rows, columns), np.float32)
    for _ in range(paths):
        left, right, middle = data.scales(rows, 1), data.scales(columns), data.scales(rank)
        values += left * ((data.signs(rows, rank) * middle) @ data.signs(rank, columns)) * right
    return values


INT8, INT4 = ("q8_row", "q8_2f"), ("q4_block", "q4_tiled", "q4tp")
_DECODERS: dict[str, Callable[..., np.ndarray]] = {
    **{name: partial(_int8, name) for name in INT8},
    **{name: partial(_int4, name) for name in INT4},
    "vbit": partial(_vbit, False),
    "vbit_ro": partial(_vbit, True),
    "q2tp": _q2tp,
    "q1": _q1,
    "q1s": _q1s,
    "q1t": _q1t,
    "q1g": _q1g,
    "mxfp4": _mxfp4,
    "blr": _blr,
}


def decode(dtype: str, shape: tuple[int, ...], payload: np.ndarray) -> np.ndarray:
    """A fresh float32 array of `shape` from a uint8 `payload`."""
    if dtype in dtypes.RESERVED:
        raise UnsupportedError(f"the dtype {dtype} is reserved and has no layout")
    if 0 in shape:
        if math.prod(size for size in shape if size) >= 1 << 60:
            raise FormatError(f"its shape {list(shape)} is too large")
        return np.zeros(shape, np.float32)
    data = Cursor(payload)
    # Stored scales may be infinite or NaN; the values then are too, which is the right answer.
    with np.errstate(all="ignore"):
        if dtype in dtypes.PLAIN:
            return data.take(dtypes.PLAIN[dtype], *shape).astype(np.float32)
        values = _DECODERS[dtype](data, *shape).reshape(shape)
    if len(data.rest):
        raise FormatError(f"{len(data.rest)} bytes are left over")
    return values
