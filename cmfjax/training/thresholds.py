"""Turning float64 bounds into tests that a device with x64 off decides exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.training.words import U64_MAX, to_words


@dataclass(frozen=True)
class Rule:
    """One canary's inclusive bounds and its ceilings."""

    lower: float
    upper: float
    memory_limit: int = U64_MAX
    work_limit: int = U64_MAX


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Thresholds:
    """Pairs are (least, most) allowed. Arrays of five are in canary order."""

    utility: jax.Array
    """`[positions + 1, 2]`: the allowed change in correct answers, by the number asked."""
    retention: jax.Array
    drift: jax.Array
    work_range: jax.Array
    """The tallies at which the resource measurement is within its bounds."""
    memory: jax.Array
    memory_limits: jax.Array
    work_limits: jax.Array


def _count_ranges(rule: Rule, positions: int) -> np.ndarray:
    asked = np.maximum(np.arange(positions + 1), 1)[:, None]

    def least(bound: float) -> np.ndarray:
        bound = min(max(bound, -2), 2)
        near = np.ceil(bound * asked) + np.arange(-1, 2)
        return np.where(near / asked >= bound, near, np.inf).min(1)

    return np.stack([least(rule.lower), -least(-rule.upper)], 1).astype(np.int32)


def _rounded_up(bound: float) -> np.float32:
    with np.errstate(over="ignore"):
        near = np.float32(bound)
        return near if float(near) >= bound else np.nextafter(near, np.float32("inf"))


def _first_tally(holds: Callable[[int], bool]) -> int:
    low, high = 0, U64_MAX + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low


def _work_range(rule: Rule, memory: int) -> tuple[int, int]:
    def measure(work: int) -> float:
        return max(float(memory) / float(rule.memory_limit), float(work) / float(rule.work_limit))

    least = _first_tally(lambda work: measure(work) >= rule.lower)
    most = _first_tally(lambda work: measure(work) > rule.upper) - 1
    return (least, most) if least <= most else (1, 0)


def tabulate(rules: Sequence[Rule], positions: int, memory: int) -> Thresholds:
    """For five `rules`, up to `positions` counted positions and `memory` bytes in use."""
    utility, retention, drift, _, resources = rules
    return Thresholds(
        utility=jnp.asarray(_count_ranges(utility, positions)),
        retention=jnp.asarray(_count_ranges(retention, positions)),
        drift=jnp.asarray(np.array([_rounded_up(drift.lower), -_rounded_up(-drift.upper)])),
        work_range=jnp.asarray(to_words(_work_range(resources, memory))),
        memory=jnp.asarray(to_words(memory)),
        memory_limits=jnp.asarray(to_words([rule.memory_limit for rule in rules])),
        work_limits=jnp.asarray(to_words([rule.work_limit for rule in rules])),
    )
