"""What the benchmarks share."""

import os
import platform
import time

import cpuinfo
import jax


def seconds_by_round(runs, rounds):
    """Each function's times. They take turns, so a slow spell of the machine hits them all.

    The first round also compiles, so give at least two.
    """
    seconds = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
    return seconds


def best_seconds(runs, rounds):
    return {name: min(times) for name, times in seconds_by_round(runs, rounds).items()}


def describe_machine(*peers):
    name = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (jax, *peers))
    return f"{os.cpu_count()} cores of {name}; {versions}"
