"""What the machine offers a run: its memory, and how fast it multiplies matrices."""

import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import psutil

from cmfjax.model import ModelConfig
from cmfjax.model.linear.dense import Dense

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PROBE_ROWS, _PROBE_MAX_SIDE, _PROBE_ROUNDS, _PROBE_PRODUCTS = 384, 2048, 12, 4


def has_device_memory() -> bool:
    """Whether arrays live in an accelerator's memory, and not in the process's own."""
    return "bytes_limit" in _device_stats()


def available_memory() -> int:
    """Bytes that this process could hold in all, without swapping."""
    if has_device_memory():
        return _device_stats()["bytes_limit"]
    held = psutil.Process().memory_info()
    # Mapped files count as available already.
    limits = [psutil.virtual_memory().available + held.rss - getattr(held, "shared", 0)]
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
