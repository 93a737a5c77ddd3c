import platform
import subprocess
import sys

import pytest

PROBE = """
import ctypes, sys
from cmfjax.cli.allocator import keep_freed_memory
keep_freed_memory()
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
address = malloc(int(sys.argv[1]))
heaps = [line.split()[0].split("-") for line in open("/proc/self/maps") if "[heap]" in line]
print(any(int(start, 16) <= address < int(end, 16) for start, end in heaps))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(("size", "kept"), [(600 << 20, True), (900 << 20, False)])
def test_only_moderate_blocks_stay_in_the_heap(size, kept):
    printed = subprocess.check_output([sys.executable, "-c", PROBE, str(size)], text=True)
    assert printed.strip() == str(kept)
