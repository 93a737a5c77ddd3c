"""Turning float64 bounds into tests that a device with x64 off decides exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._numeric.pytrees import pytree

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


def _count_ranges(rule: Rule, positions: int) -> jax.Array:
    def least(bound: Any) -> jax.Array:
        # A bound that is an array has its own precision, and may be traced.
        xp: Any = jnp if isinstance(bound, jax.Array) else np
        bound = xp.clip(bound if xp is jnp else float(bound), -2.0, 2.0)
        asked = xp.maximum(xp.arange(positions + 1, dtype=bound.dtype), 1)[:, None]
        near = xp.ceil(bound * asked) + xp.arange(-1, 2, dtype=bound.dtype)[None]
        # XLA may divide by multiplying with a reciprocal, which can lose the last bit.
        slack = 0 if xp is np else 2 * jnp.finfo(bound.dtype).eps * abs(bound)
        enough = near / asked >= bound - slack
        return jnp.asarray(xp.where(enough, near, near[:, -1:]).min(1).astype(np.int32))

    return jnp.stack([least(rule.lower), -least(-rule.upper)], 1)


def _rounded_up(bound: Any) -> Any:
    if isinstance(bound, jax.Array):
        return bound.astype(jnp.float32)
    with np.errstate(over="ignore"):
        near = np.float32(bound)
        return near if float(near) >= bound else np.nextafter(near, np.float32("inf"))


def tabulate(rules: Sequence[Rule], positions: int) -> Thresholds:
    """For the rules in canary order, and up to `positions` counted positions."""
    utility, retention, drift, *_ = rules
    return Thresholds(
        utility=_count_ranges(utility, positions),
        retention=_count_ranges(retention, positions),
        drift=jnp.stack([_rounded_up(drift.lower), -_rounded_up(-drift.upper)]),
    )
