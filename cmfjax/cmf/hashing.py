"""hash64, the format's checksum. It cannot see reordered 8-byte words, so it proves nothing."""

from typing import TypeAlias

import numpy as np

Bytes: TypeAlias = bytes | bytearray | memoryview | np.ndarray

_MASK = (1 << 64) - 1
_FIRST, _SECOND, _GOLDEN = 0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53, 0x9E3779B97F4A7C15
# Small enough that every pass over a block stays in the L2 cache.
_BLOCK_WORDS = 1 << 14
_POSITION_TERMS = np.arange(_BLOCK_WORDS, dtype=np.uint64) * np.uint64(_GOLDEN)


def as_bytes(data: Bytes) -> np.ndarray:
    """A flat uint8 view of `data`, without a copy where it is contiguous."""
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return np.frombuffer(data, np.uint8)


def _mix(word: int) -> int:
    word = (word ^ word >> 33) * _FIRST & _MASK
    word = (word ^ word >> 33) * _SECOND & _MASK
    return word ^ word >> 33


def hash64(data: Bytes) -> int:
    """The CMF hash of `data`, as an unsigned 64-bit integer."""
    raw = as_bytes(data)
    whole = len(raw) // 8
    words = raw[: whole * 8].view("<u8")
    scratch = np.empty((2, min(whole, _BLOCK_WORDS)), np.uint64)
    shift = np.uint64(33)
    mixed = positions = 0
    for start in range(0, whole, _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS]
        value, spare = scratch[:, : len(block)]
        np.right_shift(block, shift, out=value)
        value ^= block
        value *= np.uint64(_FIRST)
        value ^= np.right_shift(value, shift, out=spare)
        value *= np.uint64(_SECOND)
        mixed ^= int(np.bitwise_xor.reduce(value))
        np.add(_POSITION_TERMS[: len(block)], np.uint64(start * _GOLDEN & _MASK), out=spare)
        positions ^= int(np.bitwise_xor.reduce(spare))
    # The mixer's last shift is linear over XOR, so it is applied once, after the reduction.
    total = mixed ^ mixed >> 33 ^ positions
    if len(raw) % 8:
        total ^= _mix(int.from_bytes(raw[whole * 8 :].tobytes(), "little"))
        total ^= whole * _GOLDEN & _MASK
    return _mix(total ^ len(raw))


def hex64(value: int) -> str:
    return f"{value:016x}"
