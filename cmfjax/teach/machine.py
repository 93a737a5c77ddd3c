"""What the machine offers a run: its memory, and how fast it multiplies matrices."""

import os
import re
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from cmfjax.model import ModelConfig
from cmfjax.model.linear import Dense

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PROBE_ROWS, _PROBE_MAX_SIDE, _PROBE_ROUNDS, _PROBE_PRODUCTS = 384, 2048, 12, 4


def has_device_memory() -> bool:
    """Whether arrays live in an accelerator's memory, and not in the process's own."""
    return "bytes_limit" in _device_stats()


def available_memory() -> int:
    """Bytes that this process could hold in all, without swapping."""
    if has_device_memory():
        return _device_stats()["bytes_limit"]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if free := _kernel_figure("/proc/meminfo", "MemAvailable"):
        limits.append(free + _kernel_figure("/proc/self/status", "RssAnon"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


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


def _kernel_figure(path: str, name: str) -> int:
    """In bytes; 0 where the system does not give it."""
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return 0
