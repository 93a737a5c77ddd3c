"""The five canaries' verdict: tallies, the resource canary, precedence and the join."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import optax

from cmfjax.training import words
from cmfjax.training.metrics import Availability, Finding, Reason, first_reason
from cmfjax.training.thresholds import Thresholds


class Canary(enum.IntEnum):
    """Numbered as in xlog. `NONE` also marks the checks of every step, which need no anchors."""

    NONE = 0
    SYMBOLIC_UTILITY = 1
    RETAINED_BEHAVIOR = 2
    LOGIT_DRIFT = 3
    GOAL_CHAIN = 4
    RESOURCE_LIMITS = 5


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Verdict:
    reason: jax.Array
    canary: jax.Array
    """The canary whose reason won."""
    findings: Finding
    """All five results, stacked: canary `k` is at index `k - 1`."""
    memory: jax.Array
    """Bytes, as a 64-bit word."""
    work: jax.Array
    """Units of work in the whole update, as a 64-bit word that stops at 2^64 - 1."""

    def measurement(self, canary: Canary) -> jax.Array:
        """NaN unless that canary's measurement is complete."""
        obtained = self.findings.availability[..., canary - 1] == Availability.OBTAINED
        return jnp.where(obtained, self.findings.measurement[..., canary - 1], jnp.nan)

    @property
    def utility(self) -> jax.Array:
        return self.measurement(Canary.SYMBOLIC_UTILITY)

    @property
    def retention(self) -> jax.Array:
        return self.measurement(Canary.RETAINED_BEHAVIOR)

    @property
    def drift(self) -> jax.Array:
        return self.measurement(Canary.LOGIT_DRIFT)

    @classmethod
    def unmeasured(cls) -> "Verdict":
        nothing = words.widen(0)
        return cls(jnp.int32(0), jnp.int32(0), _stack([Finding.empty()] * 5), nothing, nothing)

    def overruled(self, refused: jax.Array, reason: Reason) -> "Verdict":
        """Put a check of the step itself ahead of the canaries."""
        return replace(
            self,
            reason=jnp.where(refused, jnp.int32(reason), self.reason),
            canary=jnp.where(refused, jnp.int32(Canary.NONE), self.canary),
        )


def _stack(findings: Sequence[Finding]) -> Finding:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *findings)


def _resource_limits(thresholds: Thresholds, work: jax.Array) -> Finding:
    memory_share = words.to_float(thresholds.memory) / words.to_float(thresholds.memory_limits[4])
    work_share = words.to_float(work) / words.to_float(thresholds.work_limits[4])
    least, most = thresholds.work_range
    outside = words.less(work, least) | words.less(most, work)
    return replace(
        Finding.empty(),
        reason=first_reason((outside, Reason.OUTSIDE_BOUNDS)),
        availability=jnp.int32(Availability.OBTAINED),
        measurement=jnp.maximum(memory_share, work_share),
    )


def join(
    measured: Sequence[Finding],
    thresholds: Thresholds,
    earlier_work: jax.Array | None = None,
    overflowed: jax.Array | bool = False,
    blocked: jax.Array | int = Reason.NONE,
) -> Verdict:
    """Add the resource canary to the first four, and name the refusal that takes precedence.

    Args:
        earlier_work: The tally before the canaries, and `overflowed` whether it can be trusted.
        blocked: A reason that keeps every canary from running.
    """
    running = jnp.asarray(blocked) == Reason.NONE
    skipped = replace(Finding.empty(), reason=jnp.int32(blocked))

    def unless_blocked(finding: Finding) -> Finding:
        return optax.tree_utils.tree_where(running, finding, skipped)

    four = [unless_blocked(finding) for finding in measured]
    work = words.widen(0) if earlier_work is None else earlier_work
    for part in (words.widen(5), *(finding.work for finding in four)):
        work, carried = words.add(work, part)
        work, overflowed = jnp.where(carried, ~jnp.uint32(0), work), carried | overflowed
    findings = _stack([*four, unless_blocked(_resource_limits(thresholds, work))])

    own = first_reason(
        (findings.reason != Reason.NONE, findings.reason),
        (words.less(thresholds.memory_limits, thresholds.memory), Reason.MEMORY_LIMIT_EXCEEDED),
    )
    of_work = first_reason(
        (overflowed, Reason.WORK_OVERFLOW),
        (words.less(thresholds.work_limits, work), Reason.WORK_LIMIT_EXCEEDED),
    )
    clean = len(Reason)
    ranks = jnp.minimum(*(jnp.where(r == Reason.NONE, clean, r) for r in (own, of_work)))
    reason = ranks.min() % clean
    canary = jnp.where(reason == Reason.NONE, 0, ranks.argmin() + 1).astype(jnp.int32)
    return Verdict(reason, canary, replace(findings, reason=ranks % clean), thresholds.memory, work)
