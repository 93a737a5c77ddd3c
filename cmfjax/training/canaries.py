"""Canaries: measurements on held-out anchors that decide whether an update may stand."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.errors import InputError

_CHUNK_POSITIONS = 128


class Canary(enum.IntEnum):
    """Numbered as in xlog. `NONE` also marks the finiteness check, which needs no anchors."""

    NONE = 0
    RETAINED_BEHAVIOR = 2
    LOGIT_DRIFT = 3


class Reason(enum.IntEnum):
    """Why an update was refused, numbered as in xlog. The smallest code takes precedence."""

    NONE = 0
    NON_FINITE_MEASUREMENT = 1
    OUTSIDE_BOUNDS = 2


@dataclass(frozen=True)
class Bounds:
    """Inclusive limits on the two measurements."""

    retention: float = -0.2
    """Least change, against the starting model, in the share of anchor labels predicted."""
    drift: float = 15.0
    """Largest change in any log-probability, in nats, against the last accepted state."""

    def __post_init__(self) -> None:
        if not (-1 <= self.retention <= 0 < self.drift):
            raise InputError(f"{self} needs retention in [-1, 0] and drift above 0")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Anchors:
    """Held-out positions whose behaviour an update must keep.

    Wrap both functions in `jax.tree_util.Partial`, so that the arrays they hold stay arguments of
    a jitted step and are not compiled into it.
    """

    features: Callable[[Any], jax.Array]
    """From parameters to `[N, D]`, for the `N` positions."""
    readout: Callable[[jax.Array], jax.Array]
    """From `[n, D]` to logits `[n, V]`. It must not depend on the trained parameters."""
    labels: jax.Array
    """`[N]`: the token expected at each position."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Verdict:
    reason: jax.Array
    canary: jax.Array
    retention: jax.Array
    drift: jax.Array


def compare(
    anchors: Anchors, baseline: jax.Array, candidate: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each position: whether the candidate predicts its label, and its drift in nats.

    Drift is NaN where a logit is not finite. Logits exist for one chunk of positions at a time.
    """
    chex.assert_equal_shape([baseline, candidate])
    chex.assert_shape(anchors.labels, candidate.shape[:1])
    count = len(candidate)
    chunks = -(-count // _CHUNK_POSITIONS)
    size = -(-count // chunks)

    def one_chunk(positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        old, new = (
            anchors.readout(x[positions]).astype(jnp.float32) for x in (baseline, candidate)
        )
        drift = jnp.abs(jax.nn.log_softmax(new) - jax.nn.log_softmax(old)).max(-1)
        finite = (jnp.isfinite(old) & jnp.isfinite(new)).all(-1)
        return finite & (new.argmax(-1) == anchors.labels[positions]), jnp.where(
            finite, drift, jnp.nan
        )

    positions = jnp.minimum(jnp.arange(chunks * size), count - 1).reshape(chunks, size)
    correct, drift = lax.map(one_chunk, positions)
    return correct.reshape(-1)[:count], drift.reshape(-1)[:count]


def judge(
    bounds: Bounds, start_correct: jax.Array, correct: jax.Array, drift: jax.Array
) -> Verdict:
    """Apply `bounds`. Retention is decided on integer counts, so rounding cannot tip it."""
    count = len(correct)
    change = correct.sum() - start_correct.sum()
    nearest = math.ceil(bounds.retention * count)
    least = min(k for k in range(nearest - 1, nearest + 2) if k / count >= bounds.retention)
    largest = drift.max()
    failures = [jnp.isnan(drift).any(), change < least, largest > bounds.drift]
    reasons = [Reason.NON_FINITE_MEASUREMENT, Reason.OUTSIDE_BOUNDS, Reason.OUTSIDE_BOUNDS]
    canaries = [Canary.RETAINED_BEHAVIOR, Canary.RETAINED_BEHAVIOR, Canary.LOGIT_DRIFT]
    return Verdict(
        reason=jnp.select(failures, [jnp.int32(r) for r in reasons], jnp.int32(Reason.NONE)),
        canary=jnp.select(failures, [jnp.int32(c) for c in canaries], jnp.int32(Canary.NONE)),
        retention=change.astype(jnp.float32) / count,
        drift=largest,
    )


def explain(verdict: Verdict, bounds: Bounds) -> str:
    """One clause that says why an update was refused."""
    if verdict.reason == Reason.NONE:
        return "no update was refused"
    if verdict.canary == Canary.NONE:
        return "the loss, the parameters or the optimiser state held NaN or infinity"
    if verdict.reason == Reason.NON_FINITE_MEASUREMENT:
        return "the logits on the anchors held NaN or infinity"
    if verdict.canary == Canary.RETAINED_BEHAVIOR:
        return (
            f"retention of the anchors' tokens changed by {verdict.retention:.3f} from the start, "
            f"and the bound is {bounds.retention}"
        )
    return f"log-probabilities drifted by {verdict.drift:.1f} nats, and the bound is {bounds.drift}"
