"""Turning float64 bounds into tests that a device with x64 off decides exactly."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.pytrees import pytree

U64_MAX = 2**64 - 1


@dataclass(frozen=True)
class Rule:
    """One canary's inclusive bounds and its ceilings."""

    lower: float
    upper: float
    memory_limit: int = U64_MAX
    work_limit: int = U64_MAX


@pytree
class Thresholds:
    """Pairs are (least, most) allowed."""

    utility: jax.Array
    """`[positions + 1, 2]`: the allowed change in correct answers, by the number asked."""
    retention: jax.Array
    drift: jax.Array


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


def tabulate(rules: Sequence[Rule], positions: int) -> Thresholds:
    """For the rules in canary order, and up to `positions` counted positions."""
    utility, retention, drift, *_ = rules
    return Thresholds(
        utility=jnp.asarray(_count_ranges(utility, positions)),
        retention=jnp.asarray(_count_ranges(retention, positions)),
        drift=jnp.asarray(np.array([_rounded_up(drift.lower), -_rounded_up(-drift.upper)])),
    )
