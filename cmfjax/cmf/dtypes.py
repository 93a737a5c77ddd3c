"""The format's element types: their ids, and how many bytes a tensor of each takes."""

import math

import ml_dtypes
import numpy as np

from cmfjax._numeric.integers import ceil_div
from cmfjax.errors import FormatError

GROUP = 32
# Position in this tuple is the id stored in the directory.
NAMES = (
    "f32", "f16", "bf16", "q8_row", "q4_block", "mix8_4", "u8", "q4_col", "vbit", "q8_2f",
    "vbit_ro", "q4_tiled", "q1", "q1s", "q1t", "q4tp", "q2tp", "u32", "u64", "blr", "q1g", "mxfp4",
)  # fmt: skip
FLOATS: dict[str, np.dtype] = {
    "f32": np.dtype("<f4"),
    "f16": np.dtype("<f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
INTEGERS: dict[str, np.dtype] = {
    "u8": np.dtype("u1"),
    "u32": np.dtype("<u4"),
    "u64": np.dtype("<u8"),
}
PLAIN = FLOATS | INTEGERS
RESERVED = ("mix8_4", "q4_col")
# Their length depends on their content; `payload_size` is then the least that it can be.
VARIABLE_LENGTH = ("vbit", "vbit_ro", "q1s", "q1t", "blr", *RESERVED)
_COLUMN_MULTIPLE = {"q8_row": 1, "q8_2f": 1, "blr": 8, "q1g": 128}


def fits(dtype: str, shape: tuple[int, ...]) -> bool:
    if dtype in PLAIN or dtype == "q4_block" or dtype in RESERVED:
        return True
    return len(shape) == 2 and shape[1] % _COLUMN_MULTIPLE.get(dtype, GROUP) == 0


def ladder_code_bytes(columns: int) -> int:
    """Bytes of 5-bit scale codes in one row of `q4tp` or `q2tp`."""
    return math.ceil(5 * (columns // GROUP) / 8)


def payload_size(dtype: str, shape: tuple[int, ...]) -> int:
    count = math.prod(shape)
    if dtype in PLAIN:
        return count * PLAIN[dtype].itemsize
    if dtype in RESERVED:
        return 0
    if dtype == "q4_block":
        return 18 * ceil_div(count, GROUP)
    if not fits(dtype, shape):
        multiple = _COLUMN_MULTIPLE.get(dtype, GROUP)
        raise FormatError(f"{dtype} needs a matrix with a multiple of {multiple} columns: {shape}")
    rows, columns = shape
    groups = count // GROUP
    ladders = rows * (4 + ladder_code_bytes(columns))
    return {
        "q8_row": count + 2 * rows,
        "q8_2f": count + 2 * rows + 2 * columns,
        "vbit": rows + 14 * groups,
        "vbit_ro": rows + 14 * groups + 4 * (rows + 1),
        "q4_tiled": 18 * groups,
        "q1": 6 * groups,
        "q1s": 6 * groups + 4,
        "q1t": 9 * groups + 4 * (rows + 1),
        "q4tp": 16 * groups + ladders,
        "q2tp": 8 * groups + ladders,
        "blr": 32 + 3 * (rows + columns),
        "q1g": count // 8 + count // 64,
        "mxfp4": 17 * groups,
    }[dtype]
