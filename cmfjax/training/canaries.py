"""The five canaries' verdict: which refusal takes precedence."""

import enum
from collections.abc import Sequence
from dataclasses import field, replace

import jax
import jax.numpy as jnp

from cmfjax._numeric.pytrees import pytree
from cmfjax._numeric.shapes import expect_shape
from cmfjax.training.metrics import Availability, Finding, Measured, Reason, first_reason
from cmfjax.training.thresholds import Rule


class Canary(enum.IntEnum):
    """Numbered as in xlog. `NONE` also marks the checks of every step, and your measurements."""

    NONE = 0
    SYMBOLIC_UTILITY = 1
    RETAINED_BEHAVIOR = 2
    LOGIT_DRIFT = 3
    GOAL_CHAIN = 4
    RESOURCE_LIMITS = 5


@pytree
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
    measurements: dict[str, Finding] = field(default_factory=dict)
    """The result of each of your own measurements, by name."""

    def measurement(self, canary: Canary | str) -> jax.Array:
        """What a canary, or one of your own measurements, found. NaN unless that is complete."""
        if isinstance(canary, str):
            state, value = (
                self.measurements[canary].availability,
                self.measurements[canary].measurement,
            )
        else:
            state = self.findings.availability[..., canary - 1]
            value = self.findings.measurement[..., canary - 1]
        with jax.debug_nans(False):
            return jnp.where(state == Availability.OBTAINED.value, value, jnp.nan)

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
        nothing = Finding.empty().work
        return cls(jnp.int32(0), jnp.int32(0), _stack([Finding.empty()] * 5), nothing, nothing)

    def overruled(self, refused: jax.Array, reason: Reason) -> "Verdict":
        """Put a check of the step itself ahead of the canaries."""
        expect_shape("refused", refused, (), self.reason.shape, meaning="one flag a verdict")
        return replace(
            self,
            reason=jnp.where(refused, jnp.int32(reason), self.reason),
            canary=jnp.where(refused, jnp.int32(Canary.NONE), self.canary),
        )


def _stack(findings: Sequence[Finding]) -> Finding:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *findings)


def resource_finding(share: jax.Array, outside: jax.Array | bool) -> Finding:
    """The fifth canary, which measures the larger share used of the two limits."""
    reason, obtained = first_reason((outside, Reason.OUTSIDE_BOUNDS)), Availability.OBTAINED
    return replace(
        Finding.empty(), reason=reason, availability=jnp.int32(obtained), measurement=share
    )


def join(
    five: Sequence[Finding],
    over_memory: jax.Array | bool,
    work_reason: jax.Array,
    memory: jax.Array,
    work: jax.Array,
) -> Verdict:
    """Name the refusal that takes precedence. Limits may be tested for each canary."""
    findings = _stack(five)
    own = first_reason(
        (findings.reason != Reason.NONE, findings.reason),
        (over_memory, Reason.MEMORY_LIMIT_EXCEEDED),
    )
    clean = len(Reason)
    ranks = jnp.minimum(*(jnp.where(r == Reason.NONE, clean, r) for r in (own, work_reason)))
    reason = ranks.min() % clean
    canary = jnp.where(reason == Reason.NONE, 0, ranks.argmin() + 1).astype(jnp.int32)
    return Verdict(reason, canary, replace(findings, reason=ranks % clean), memory, work)


def judge(measured: Sequence[Measured], memory: int, limits: Rule) -> Verdict:
    """The default guard's verdict. Work is tallied in float32, so to about seven digits."""

    def halves(count: jax.Array) -> jax.Array:
        return jnp.stack([count % 2.0**32, count // 2.0**32]).astype(jnp.uint32)

    spent = [m.positions.astype(jnp.float32) * float(m.work_per_position) for m in measured]
    four = [replace(m.finding, work=halves(own)) for m, own in zip(measured, spent, strict=True)]
    work = jnp.stack(spent).sum() + 5
    share = jnp.maximum(memory / limits.memory_limit, work / float(limits.work_limit))
    over_work = first_reason((work > float(limits.work_limit), Reason.WORK_LIMIT_EXCEEDED))
    held = jnp.array(divmod(memory, 2**32)[::-1], jnp.uint32)
    five = [*four, resource_finding(share, False)]
    return join(five, memory > limits.memory_limit, over_work, held, halves(work))
