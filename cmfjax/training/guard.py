"""The guard: an optimiser step that is kept or undone on the device, with no host sync."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from cmfjax.errors import InputError
from cmfjax.training.canaries import (
    Anchors,
    Bounds,
    Canary,
    Reason,
    Verdict,
    compare,
    explain,
    judge,
)

_STATIC = {"static": True}
_RECOVERY = 2**0.5


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Trainable:
    """What a refusal rolls back together."""

    params: Any
    opt_state: optax.OptState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GuardState:
    current: Trainable
    """Where training stands. It may hold steps that the canaries have not yet seen."""
    accepted: Trainable
    """The last state that passed the canaries. This is the one to keep."""
    accepted_features: jax.Array
    start_correct: jax.Array
    step: jax.Array
    """Steps attempted. It advances on a refusal too, so that the same batch is not retried."""
    scale: jax.Array
    refusals: jax.Array
    last_refusal: Verdict
    halted: jax.Array
    """Set by a refusal at the smallest scale. Later updates change nothing."""

    @property
    def params(self) -> Any:
        return self.current.params


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepReport:
    loss: jax.Array
    checked: jax.Array
    """Whether the canaries ran. If not, the verdict's measurements are NaN."""
    verdict: Verdict
    scale: jax.Array


def _all_finite(tree: Any) -> jax.Array:
    inexact = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]
    return jnp.stack([jnp.isfinite(x).all() for x in inexact]).all()


def _unmeasured(reason: jax.Array | int) -> Verdict:
    return Verdict(
        jnp.int32(reason), jnp.int32(Canary.NONE), jnp.float32("nan"), jnp.float32("nan")
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Guard:
    """Wraps an optax optimiser. A pytree: pass it to a jitted step as an argument.

    Every step is checked for NaN and infinity, and a bad one is dropped. Every `check_every`
    steps the canaries run, and a failure returns to the last accepted state. Each refusal halves
    later updates; one at `min_scale` halts the run.
    """

    optimizer: optax.GradientTransformation = field(metadata=_STATIC)
    anchors: Anchors
    bounds: Bounds = field(default=Bounds(), metadata=_STATIC)
    check_every: int = field(default=4, metadata=_STATIC)
    min_scale: float = field(default=1 / 16, metadata=_STATIC)

    def __post_init__(self) -> None:
        if self.check_every < 1 or not 0 < self.min_scale <= 1:
            raise InputError("a guard needs check_every >= 1 and min_scale in (0, 1]")

    def init(self, params: Any) -> GuardState:
        features = self.anchors.features(params)
        start = Trainable(params, self.optimizer.init(params))
        state = GuardState(
            current=start,
            accepted=start,
            accepted_features=features,
            start_correct=compare(self.anchors, features, features)[0],
            step=jnp.int32(0),
            scale=jnp.float32(1),
            refusals=jnp.int32(0),
            last_refusal=_unmeasured(Reason.NONE),
            halted=jnp.bool_(False),
        )
        # No buffer may appear twice, or belong to the caller, if the state is to be donated.
        return jax.tree.map(jnp.copy, state)

    def update(
        self, state: GuardState, grads: Any, loss: jax.Array, check: jax.Array | bool = False
    ) -> tuple[GuardState, StepReport]:
        """Take one step. Set `check` on the last one, so that no step is left unjudged."""
        updates, opt_state = self.optimizer.update(grads, state.current.opt_state, state.params)
        updates = jax.tree.map(lambda u: u * state.scale.astype(u.dtype), updates)
        candidate = Trainable(optax.apply_updates(state.params, updates), opt_state)
        finite = _all_finite((loss, candidate))
        # Selecting, not masking: NaN times zero is NaN, and a zero gradient still moves Adam.
        current = optax.tree_utils.tree_where(finite & ~state.halted, candidate, state.current)
        state = replace(state, current=current, step=state.step + 1)

        due = ((state.step % self.check_every == 0) | check) & ~state.halted
        state, verdict = lax.cond(due, self._check, lambda s: (s, _unmeasured(Reason.NONE)), state)
        dropped = replace(
            verdict, reason=jnp.int32(Reason.NON_FINITE_MEASUREMENT), canary=jnp.int32(Canary.NONE)
        )
        verdict = optax.tree_utils.tree_where(finite, verdict, dropped)
        refused = (verdict.reason != Reason.NONE) & ~state.halted
        recovered = jnp.where(due, jnp.minimum(state.scale * _RECOVERY, 1), state.scale)
        report = StepReport(loss, due, verdict, state.scale)
        return replace(
            state,
            scale=jnp.where(refused, jnp.maximum(state.scale / 2, self.min_scale), recovered),
            refusals=state.refusals + refused.astype(jnp.int32),
            last_refusal=optax.tree_utils.tree_where(refused, verdict, state.last_refusal),
            halted=state.halted | refused & (state.scale <= self.min_scale),
        ), report

    def explain(self, state: GuardState) -> str:
        """Why the latest refusal happened. Reads from the device."""
        return explain(jax.device_get(state.last_refusal), self.bounds)

    def _check(self, state: GuardState) -> tuple[GuardState, Verdict]:
        features = self.anchors.features(state.params)
        correct, drift = compare(self.anchors, state.accepted_features, features)
        verdict = judge(self.bounds, state.start_correct, correct, drift)
        kept, kept_features = optax.tree_utils.tree_where(
            verdict.reason == Reason.NONE,
            (state.current, features),
            (state.accepted, state.accepted_features),
        )
        return replace(state, current=kept, accepted=kept, accepted_features=kept_features), verdict
