"""What the benchmarks share."""

import os
import platform
import time
from pathlib import Path

import jax


def best_seconds(runs, rounds):
    """Each function's best time. They take turns, so a slow spell of the machine hits them all.

    The first round also compiles, so give at least two.
    """
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def describe_machine(*peers):
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (jax, *peers))
    return f"{os.cpu_count()} cores of {next(iter(names), platform.machine())}; {versions}"
