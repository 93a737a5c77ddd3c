"""Telling glibc to keep freed memory, which the next compiled program asks for again."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_KEPT_BYTES = 1 << 30
# The heap fragments, and ends up holding a block three or four times. So larger ones are mapped.
_LARGEST_BLOCK, _LARGEST_BLOCK_IN_OLD_GLIBC = 3 << 28, 1 << 25


def keep_freed_memory() -> None:
    """By default each training step maps its scratch space anew, and pays for every page.

    Call this before JAX starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)
        mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
        # An older glibc ignores the second of these.
        mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK_IN_OLD_GLIBC)
        mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
