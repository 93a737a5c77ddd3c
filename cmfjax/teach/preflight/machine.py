"""What the machine offers a run: its memory, its disks, and how fast it multiplies matrices."""

import ctypes
import math
import os
import platform
import resource
import shutil
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import psutil

from cmfjax.errors import InputError
from cmfjax.model import ModelConfig
from cmfjax.model.linear.dense import Dense

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The share of a GPU's memory that JAX takes. The rest must hold CUDA's own context and libraries.
_POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_USUAL_POOL, _LARGEST_POOL = 0.75, 0.95
_PROBE_ROWS, _PROBE_MAX_SIDE, _PROBE_ROUNDS, _PROBE_PRODUCTS = 384, 2048, 12, 4


def has_device_memory() -> bool:
    """Whether arrays live in an accelerator's memory, and not in the process's own."""
    return "bytes_limit" in _device_stats()


def available_memory() -> int:
    """Bytes that this process could hold in all, without swapping. On a GPU, JAX's pool."""
    if has_device_memory():
        return _device_stats()["bytes_limit"]
    held = psutil.Process().memory_info()
    # Mapped files count as available already.
    limits = [psutil.virtual_memory().available + held.rss - getattr(held, "shared", 0)]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def larger_pool(needed: float) -> str | None:
    """The setting under which JAX's pool would hold `needed` bytes, if the GPU has the room."""
    if not has_device_memory():
        return None
    name = next(filter(os.environ.get, _POOL_VARIABLES), _POOL_VARIABLES[-1])
    share = float(os.environ.get(name) or _USUAL_POOL)
    wanted = math.ceil(100 * share * needed / available_memory()) / 100
    if not share < wanted <= _LARGEST_POOL:
        return None
    return f"JAX takes only {share:.0%} of the GPU's memory, so set {name}={wanted}"


def check_disks(needs: Mapping[Path, float]) -> None:
    """Refuse a run whose files, given as bytes by folder, would fill a disk."""
    by_disk: Counter[int] = Counter()
    for folder, size in needs.items():
        disk, free = folder.stat().st_dev, shutil.disk_usage(folder).free
        by_disk[disk] += round(size)
        if size and by_disk[disk] > free:
            raise InputError(
                f"this run writes about {by_disk[disk] / 1e9:.2f} GB to the disk of {folder}, "
                f"which has {free / 1e9:.2f} GB free; free some, or choose another disk with "
                "--out, or with TMPDIR for temporary files"
            )


def peak_memory() -> int:
    """The most that this process has held so far."""
    if has_device_memory():
        return _device_stats().get("peak_bytes_in_use", 0)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def product_rate(config: ModelConfig) -> float:
    """Floating-point operations a second, on a product the size of one of the model's own."""
    inputs, outputs = (min(side, _PROBE_MAX_SIDE) for side in (config.hidden, config.ffn_width))
    layer = Dense(jax.device_put(np.ones((inputs, outputs), np.float32)))
    x = jax.device_put(np.ones((_PROBE_ROWS, inputs), np.float32))
    seconds = []
    for _ in range(1 + _PROBE_ROUNDS):  # the first one compiles
        start = time.perf_counter()
        jax.block_until_ready([layer(x, config.precision) for _ in range(_PROBE_PRODUCTS)])
        seconds.append(time.perf_counter() - start)
    return 2 * _PROBE_ROWS * inputs * outputs * _PROBE_PRODUCTS / min(seconds)


def _device_stats() -> dict[str, int]:
    device = jax.local_devices()[0]
    return {} if device.platform == "cpu" else device.memory_stats() or {}


def return_freed_memory() -> None:
    """glibc keeps what one job freed, in blocks of sizes that the next does not ask for."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
