"""What four of the canaries measure, from two models' logits at the same positions."""

import enum
from dataclasses import field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cmfjax import kernels
from cmfjax._numeric.pytrees import STATIC, pytree


class Reason(enum.IntEnum):
    """Why an update was refused, numbered as in xlog. The smallest code takes precedence."""

    NONE = 0
    NON_FINITE_MEASUREMENT = 1
    OUTSIDE_BOUNDS = 2
    MEMORY_LIMIT_EXCEEDED = 3
    WORK_LIMIT_EXCEEDED = 4
    INCOMPLETE_OPERANDS = 5
    PROTECTED_RETENTION_LOST = 6
    GOAL_WITNESS_INVALID = 7
    WORK_OVERFLOW = 8
    GENERATION_MISMATCH = 9


class Availability(enum.IntEnum):
    NOT_EXECUTED = 0
    INCOMPLETE = 1
    OBTAINED = 2
    """The measurement is complete, whether or not it was refused."""


@pytree
class Sight:
    """All that the canaries need to know of each position."""

    baseline: jax.Array
    """The top token, or -1 if any logit is NaN or infinite. The lowest token wins a tie."""
    candidate: jax.Array
    drift: jax.Array
    """The largest change in any log-probability."""
    vocabulary: int = field(metadata=STATIC)

    @property
    def finite(self) -> jax.Array:
        return (self.baseline >= 0) & (self.candidate >= 0)


@pytree
class Finding:
    """One canary's result."""

    reason: jax.Array
    availability: jax.Array
    measurement: jax.Array
    position: jax.Array
    """The position most to blame, or -1."""
    expected: jax.Array
    found: jax.Array
    work: jax.Array
    """As `(low, high)` halves of a 64-bit count."""

    @classmethod
    def empty(cls) -> "Finding":
        zero, nowhere = jnp.int32(0), jnp.int32(-1)
        return cls(zero, zero, jnp.float32(0), nowhere, nowhere, nowhere, jnp.zeros(2, jnp.uint32))


class Measured(NamedTuple):
    """A finding whose work is not tallied yet, since each profile does that its own way."""

    finding: Finding
    positions: jax.Array
    work_per_position: int


def compare_logits(baseline: jax.Array, candidate: jax.Array) -> Sight:
    """Reduce two arrays `[..., V]` over the vocabulary, in float32."""
    found = kernels.compare_logits(baseline, candidate)
    return Sight(found.old_top, found.new_top, found.drift, candidate.shape[-1])


def first_reason(*tests: tuple[jax.Array | bool, jax.Array | int]) -> jax.Array:
    """The reason beside the first test that holds."""
    reason = jnp.int32(Reason.NONE)
    for holds, code in reversed(tests):
        reason = jnp.where(holds, jnp.int32(code), reason)
    return reason


def _first(*masks: jax.Array) -> jax.Array:
    """The first true position of the first mask that has one, or -1."""
    return first_reason(*((mask.any(), mask.argmax() + 1) for mask in masks)) - 1


def _lost(sight: Sight, expected: jax.Array) -> jax.Array:
    return (expected >= 0) & (sight.baseline == expected) & (sight.candidate != expected)


def _change(sight: Sight, expected: jax.Array, ranges: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The change in the share answered correctly, and whether its count is outside `ranges`."""
    gained = (expected >= 0) & (sight.baseline != expected) & (sight.candidate == expected)
    change, asked = gained.sum() - _lost(sight, expected).sum(), (expected >= 0).sum()
    share = change.astype(jnp.float32) / jnp.maximum(asked, 1).astype(jnp.float32)
    return share, (change < ranges[asked, 0]) | (change > ranges[asked, 1])


def _finding(
    sight: Sight,
    expected: jax.Array,
    position: jax.Array,
    reason: jax.Array,
    complete: jax.Array,
    measurement: jax.Array,
    work: tuple[jax.Array, int],
) -> Measured:
    availability = jnp.where(complete, Availability.OBTAINED, Availability.INCOMPLETE)
    tokens = [jnp.where(position >= 0, x[position], -1) for x in (expected, sight.candidate)]
    wanted, found = (token.astype(jnp.int32) for token in tokens)
    parts = reason, jnp.int32(availability), measurement, position, wanted, found
    return Measured(Finding(*parts, Finding.empty().work), *work)


def _obligations(
    sight: Sight,
    expected: jax.Array,
    witnessed: jax.Array | bool,
    measurement: jax.Array,
    failure: tuple[jax.Array, Reason],
) -> Measured:
    asked = expected >= 0
    unreadable = asked & (~sight.finite | (expected >= sight.vocabulary))
    complete = ~unreadable.any() & witnessed
    return _finding(
        sight,
        expected,
        _first(unreadable, _lost(sight, expected)),
        first_reason((~complete, Reason.GOAL_WITNESS_INVALID), failure),
        complete,
        jnp.where(complete, measurement, 0),
        (asked.sum(), 12 * sight.vocabulary),
    )


def symbolic_utility(
    sight: Sight, expected: jax.Array, ranges: jax.Array, witnessed: jax.Array | bool = True
) -> Measured:
    """The change in the share of `expected` tokens predicted. Gains offset losses."""
    share, outside = _change(sight, expected, ranges)
    return _obligations(sight, expected, witnessed, share, (outside, Reason.OUTSIDE_BOUNDS))


def goal_chain(sight: Sight, expected: jax.Array, witnessed: jax.Array | bool = True) -> Measured:
    """Minus the share of `expected` tokens lost. Any loss is refused; none measures -0.0."""
    lost, asked = _lost(sight, expected).sum(), jnp.maximum((expected >= 0).sum(), 1)
    share = -(lost.astype(jnp.float32) / asked.astype(jnp.float32))
    return _obligations(sight, expected, witnessed, share, (lost > 0, Reason.GOAL_WITNESS_INVALID))


def _before_any(stops: jax.Array) -> jax.Array:
    return jnp.arange(len(stops)) < jnp.where(stops.any(), stops.argmax(), len(stops))


def retained_behavior(
    sight: Sight, labels: jax.Array, protected: jax.Array, ranges: jax.Array
) -> Measured:
    """The change in the share of `labels` predicted. No gain offsets a `protected` loss.

    Reasons and work are those of a scan that goes upward and stops at the first fault.
    """
    labelled, lost = labels >= 0, _lost(sight, labels)
    unusable = (labels >= sight.vocabulary) | protected & ~labelled
    stops = unusable | labelled & ~sight.finite
    passed = _before_any(stops)
    incomplete = ~labelled.any() | (protected & ~passed).any()
    incomplete |= stops.any() & unusable[stops.argmax()]
    share, outside = _change(sight, labels, ranges)
    reason = first_reason(
        (incomplete, Reason.INCOMPLETE_OPERANDS),
        (stops.any(), Reason.NON_FINITE_MEASUREMENT),
        ((lost & protected).any(), Reason.PROTECTED_RETENTION_LOST),
        (outside, Reason.OUTSIDE_BOUNDS),
    )
    complete = ~incomplete & ~stops.any()
    work = ((labelled & passed).sum(), 2 * sight.vocabulary)
    position = _first(stops, lost & protected, lost)
    return _finding(sight, labels, position, reason, complete, jnp.where(complete, share, 0), work)


def logit_drift(sight: Sight, watched: jax.Array, bounds: jax.Array) -> Measured:
    """The largest drift at a `watched` position; after a fault, the largest before it."""
    stops = watched & ~(sight.finite & jnp.isfinite(sight.drift))
    passed = watched & _before_any(stops)
    drifts = jnp.where(passed, sight.drift, 0)
    largest = drifts.max()
    reason = first_reason(
        (~watched.any(), Reason.INCOMPLETE_OPERANDS),
        (stops.any(), Reason.NON_FINITE_MEASUREMENT),
        ((largest < bounds[0]) | (largest > bounds[1]), Reason.OUTSIDE_BOUNDS),
    )
    position = _first(stops, passed & (drifts == largest))
    work = (passed.sum(), 8 * sight.vocabulary + 2)
    complete = watched.any() & ~stops.any()
    return _finding(sight, sight.baseline, position, reason, complete, largest, work)
