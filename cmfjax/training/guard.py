"""The guard: an optimiser step that is kept or undone on the device, with no host sync."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from optax.tree_utils import tree_where

from cmfjax.errors import InputError
from cmfjax.pytrees import STATIC, pytree
from cmfjax.training import metrics
from cmfjax.training.anchors import AnyAnchors, check_shapes, check_values
from cmfjax.training.canaries import Verdict, judge
from cmfjax.training.candidate import Trainable, propose, tree_bytes
from cmfjax.training.explanations import explain
from cmfjax.training.metrics import Finding, Measured, Reason
from cmfjax.training.thresholds import U64_MAX, Rule, tabulate

_RECOVERY, _PEAK_DECAY, _LEAST_SUGGESTED_SPIKE = 2**0.5, 0.99, 4.0


@dataclass(frozen=True)
class Bounds:
    """Inclusive limits on what the canaries measure."""

    retention: float = -0.2
    """Least change, against the starting model, in the share of anchor labels predicted."""
    drift: float = 15.0
    """Largest change in any log-probability, in nats, against the last accepted state."""
    utility: float = -0.05
    """Least change, against the starting model, in the share of probes answered."""
    spike: float = math.inf
    """Largest ratio of a gradient's norm to the recent peak. Adam hides a huge gradient from the
    canaries: the step stays small, but the second moment swells and learning stalls."""
    memory: int = U64_MAX
    """Most bytes in the guard's state and anchors."""
    work: int = U64_MAX
    """Most units of work in one check."""

    def __post_init__(self) -> None:
        if not (-1 <= self.retention <= 0 < self.drift and -1 <= self.utility <= 0):
            raise InputError(f"{self} needs retention and utility in [-1, 0], and drift above 0")
        if not self.spike > 1:
            raise InputError(f"{self} needs spike above 1")
        if not (1 <= self.memory <= U64_MAX and 1 <= self.work <= U64_MAX):
            raise InputError(f"{self} needs memory and work from 1 to 2^64 - 1")


def _rules(bounds: Bounds) -> list[Rule]:
    # The resource canary has no upper bound, so that a refusal names the limit that was passed.
    edges = [(bounds.utility, 1), (bounds.retention, 1), (0, bounds.drift), (0, 0), (0, math.inf)]
    return [Rule(lower, upper, bounds.memory, bounds.work) for lower, upper in edges]


@pytree
class GuardState:
    current: Trainable
    """Where training stands. It may hold steps that the canaries have not yet seen."""
    accepted: Trainable
    """The last state that passed the canaries. This is the one to keep."""
    accepted_features: Any
    start_predicted: jax.Array
    start_correct: jax.Array
    step: jax.Array
    """Steps attempted. It advances on a refusal too, so that the same batch is not retried."""
    scale: jax.Array
    gradient_peak: jax.Array
    refusals_by_reason: jax.Array
    """`[10]`, indexed by `Reason`."""
    last_refusal: Verdict
    worst: jax.Array
    """The lowest utility and retention and the highest drift and spike;  NaN until measured."""
    halted: jax.Array
    """Set by a refusal at the smallest scale. Later updates change nothing."""

    @property
    def params(self) -> Any:
        return self.current.params

    @property
    def model_state(self) -> Any:
        return self.current.model_state

    @property
    def refusals(self) -> jax.Array:
        return self.refusals_by_reason.sum(-1)


@pytree
class StepReport:
    loss: jax.Array
    checked: jax.Array
    """Whether the canaries ran. If not, the verdict's measurements are NaN."""
    verdict: Verdict
    scale: jax.Array
    spike: jax.Array
    """NaN unless the guard observes or has a spike bound, and on the first step."""


def _with_dtype_of(value: jax.Array, model: jax.Array) -> jax.Array:
    return value if value.dtype == model.dtype else value.astype(model.dtype)


def _if_true(condition: jax.Array, change: Callable[[Any], Any], value: Any) -> Any:
    """A loop of at most one turn. Unlike `lax.cond`, it copies nothing when it is skipped."""
    return lax.while_loop(
        lambda carry: carry[0], lambda carry: (~carry[0], change(carry[1])), (condition, value)
    )[1]


@pytree
class Guard:
    """Wraps an optax optimiser. A pytree: pass it to a jitted step as an argument.

    Every step is checked for NaN and infinity, and a bad one is dropped. Every `check_every`
    steps the canaries run, and a failure returns to the last accepted state. Each refusal halves
    later updates; one at `min_scale` halts the run. With `observe`, verdicts are reported and
    counted, but every update stands.
    """

    optimizer: optax.GradientTransformation = field(metadata=STATIC)
    anchors: AnyAnchors
    bounds: Bounds = field(default=Bounds(), metadata=STATIC)
    check_every: int = field(default=4, metadata=STATIC)
    min_scale: float = field(default=1 / 16, metadata=STATIC)
    observe: bool = field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        if self.check_every < 1 or not 0 < self.min_scale <= 1:
            raise InputError("a guard needs check_every >= 1 and min_scale in (0, 1]")

    def init(self, params: Any, model_state: Any = None) -> GuardState:
        """`model_state` is what changes without gradients, such as batch statistics."""
        check_shapes(self.anchors)
        start = Trainable(params, self.optimizer.init(params), model_state)
        features: Any = self.anchors.remember(start.variables)
        sight = self.anchors.look(start.variables, features, start.variables, features)
        check_values(self.anchors, sight)
        labels = jnp.ravel(self.anchors.labels)
        state = GuardState(
            current=start,
            accepted=start,
            accepted_features=features,
            start_predicted=sight.candidate,
            start_correct=(labels >= 0) & (sight.candidate == labels),
            step=jnp.int32(0),
            scale=jnp.float32(1),
            gradient_peak=jnp.float32(0),
            refusals_by_reason=jnp.zeros(len(Reason), jnp.int32),
            last_refusal=Verdict.unmeasured(),
            worst=jnp.full(4, jnp.nan, jnp.float32),
            halted=jnp.bool_(False),
        )
        # No buffer may appear twice, or belong to the caller, if the state is to be donated.
        return jax.tree.map(jnp.copy, state)

    def update(
        self,
        state: GuardState,
        grads: Any,
        loss: jax.Array,
        check: jax.Array | bool = False,
        *,
        model_state: Any = None,
        **extra_args: Any,
    ) -> tuple[GuardState, StepReport]:
        """Take one step. Set `check` on the last one, so that no step is left unjudged.

        `model_state` is its value after this step's forward. `extra_args` go to the optimiser.
        """
        candidate, finite = propose(
            self.optimizer, state.current, grads, loss, state.scale, model_state, extra_args
        )
        norm = self._gradient_norm(grads)
        spike = jnp.where(finite & (state.gradient_peak > 0), norm / state.gradient_peak, jnp.nan)
        spiked = spike > self.bounds.spike
        sound = finite & ~spiked
        peak = jnp.where(
            sound, jnp.fmax(norm, _PEAK_DECAY * state.gradient_peak), state.gradient_peak
        )
        # Selecting, not masking: NaN times zero is NaN, and a zero gradient still moves Adam.
        current = tree_where((sound | self.observe) & ~state.halted, candidate, state.current)
        # Float32 gradients widen the moments of narrower parameters, so the snapshot follows.
        accepted = jax.tree.map(_with_dtype_of, state.accepted, current)
        state = replace(
            state, current=current, accepted=accepted, step=state.step + 1, gradient_peak=peak
        )

        due = ((state.step % self.check_every == 0) | check) & ~state.halted
        state, verdict = _if_true(due, lambda s: self._check(s[0]), (state, Verdict.unmeasured()))
        verdict = verdict.overruled(spiked, Reason.OUTSIDE_BOUNDS)
        verdict = verdict.overruled(~finite, Reason.NON_FINITE_MEASUREMENT)
        refused = (verdict.reason != Reason.NONE) & ~state.halted
        backing_off = refused & (not self.observe)
        recovered = jnp.where(due, jnp.minimum(state.scale * _RECOVERY, 1), state.scale)
        lows = jnp.fmin(state.worst[:2], jnp.stack([verdict.utility, verdict.retention]))
        highs = jnp.fmax(state.worst[2:], jnp.stack([verdict.drift, spike]))
        report = StepReport(loss, due, verdict, state.scale, spike)
        return replace(
            state,
            scale=jnp.where(backing_off, jnp.maximum(state.scale / 2, self.min_scale), recovered),
            refusals_by_reason=state.refusals_by_reason.at[verdict.reason].add(jnp.int32(refused)),
            last_refusal=tree_where(refused, verdict, state.last_refusal),
            worst=jnp.concatenate([lows, highs]),
            halted=state.halted | backing_off & (state.scale <= self.min_scale),
        ), report

    def explain(self, state: GuardState, decode: Callable[[int], str] | None = None) -> str:
        """Why the latest refusal happened. `decode` gives a token's text. Reads from the device."""
        return explain(
            state.last_refusal, _rules(self.bounds), lambda _, at: self.anchors.place(at), decode
        )

    def suggest_bounds(self, state: GuardState, margin: float = 1.5) -> Bounds:
        """Bounds `margin` times as wide as the worst that a healthy run has shown so far."""
        utility, retention, drift, spike = map(float, jax.device_get(state.worst))
        if math.isnan(drift) or margin < 1:
            raise InputError("suggesting bounds needs a completed check and a margin of at least 1")

        def floor(lowest: float, expected: jax.Array | None) -> float | None:
            if expected is None or math.isnan(lowest) or not (expected >= 0).any():
                return None
            # Always room for one loss more than was seen.
            return max(margin * min(lowest, 0) - 1 / int((expected >= 0).sum()), -1)

        return replace(
            self.bounds,
            retention=floor(retention, self.anchors.labels) or self.bounds.retention,
            drift=margin * drift or self.bounds.drift,
            utility=floor(utility, self.anchors.probes) or self.bounds.utility,
            spike=self.bounds.spike
            if math.isnan(spike)
            else max(margin * spike, _LEAST_SUGGESTED_SPIKE),
        )

    def _gradient_norm(self, grads: Any) -> jax.Array:
        if self.bounds.spike == math.inf and not self.observe:
            return jnp.float32("nan")
        squares = [jnp.square(abs(g).astype(jnp.float32)).sum() for g in jax.tree.leaves(grads)]
        return jnp.sqrt(jnp.stack(squares).sum())

    def _judge(self, state: GuardState, features: Any) -> Verdict:
        anchors, old, new = self.anchors, state.accepted.variables, state.current.variables
        sight = anchors.look(old, state.accepted_features, new, features)
        since_start = replace(sight, baseline=state.start_predicted)
        labels, probes, goals, protected = jax.tree.map(
            jnp.ravel, (anchors.labels, anchors.probes, anchors.goals, anchors.protected)
        )
        protected = jnp.zeros(labels.shape, bool) if protected is None else protected
        watched = (jnp.stack(jax.tree.leaves([labels, probes, goals])) >= 0).any(0)
        limits = tabulate(_rules(self.bounds), len(labels))
        utility = goal = Measured(Finding.empty(), jnp.int32(0), 0)
        if probes is not None:
            utility = metrics.symbolic_utility(since_start, probes, limits.utility)
        if goals is not None:
            goal = metrics.goal_chain(since_start, goals)
        retention = metrics.retained_behavior(since_start, labels, protected, limits.retention)
        drift = metrics.logit_drift(sight, watched, limits.drift)
        memory = tree_bytes((state, anchors))
        return judge([utility, retention, drift, goal], memory, _rules(self.bounds)[-1])

    def _check(self, state: GuardState) -> tuple[GuardState, Verdict]:
        features = self.anchors.remember(state.current.variables)
        verdict = self._judge(state, features)
        passed = (verdict.reason == Reason.NONE) | self.observe
        state = _if_true(~passed, lambda s: replace(s, current=s.accepted), state)
        features = tree_where(passed, features, state.accepted_features)
        return replace(state, accepted=state.current, accepted_features=features), verdict
