"""The guard: an optimiser step that is kept or undone on the device, with no host sync."""

import math
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from optax.tree_utils import tree_where

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax._numeric.shapes import expect_shape
from cmfjax.errors import InputError
from cmfjax.training.alarms import counts_of, lasting_fault, sounded
from cmfjax.training.anchors import AnyAnchors, check_shapes, check_values, whole
from cmfjax.training.bounds import Bounds, is_number, rules_of
from cmfjax.training.canaries import Verdict
from cmfjax.training.candidate import Trainable, as_arrays, propose_updates
from cmfjax.training.explanations import explain, explain_measurement
from cmfjax.training.extremes import NOTHING_SEEN, over_runs, worsened
from cmfjax.training.judging import judge_anchors, judge_measurements
from cmfjax.training.measurements import Measurement, baseline_of
from cmfjax.training.metrics import Finding, Reason
from cmfjax.training.state import METRIC_NAMES, GuardState, StepReport, teach_flax_to_serialise
from cmfjax.training.varying import alike

_RECOVERY, _PEAK_DECAY, _LEAST_SUGGESTED_SPIKE = 2**0.5, 0.99, 4.0


class Step(NamedTuple):
    """All that one step did, for callers that apply updates themselves."""

    state: GuardState
    report: StepReport
    updates: Any
    taken: jax.Array
    """Whether `updates` were applied."""
    undone: jax.Array
    """Whether a check then returned to the accepted state."""


def _following(accepted: Trainable, old: Trainable, new: Trainable) -> Trainable:
    """The snapshot, once the optimiser has made `new` of `old`."""
    # What it only hands on, such as a rate that was set by hand, is never rolled back.
    states = accepted.opt_state, old.opt_state, new.opt_state
    opt_state = jax.tree.map(lambda kept, was, now: now if now is was else kept, *states)
    # Float32 gradients widen the moments of narrower parameters.
    return jax.tree.map(
        lambda kept, now: kept.astype(now.dtype), replace(accepted, opt_state=opt_state), new
    )


def _if_true(condition: jax.Array, change: Callable[[Any], Any], value: Any) -> Any:
    """A loop of at most one turn. Unlike `lax.cond`, it copies nothing when it is skipped."""
    first = alike((condition, value), (condition, value))
    return lax.while_loop(
        lambda carry: carry[0], lambda carry: alike(carry, (~carry[0], change(carry[1]))), first
    )[1]


@pytree
class Guard:
    """Wraps an optax optimiser. A pytree: pass it to a jitted step as an argument.

    Every step is checked for NaN and infinity, and a bad one is dropped. Every `check_every`
    steps the canaries run, and a failure returns to the last accepted state. Each return halves
    later updates; one at `min_scale` halts the run. With `observe`, verdicts are reported and
    counted, but every update stands.
    """

    optimizer: optax.GradientTransformation = field(metadata=STATIC)
    anchors: AnyAnchors | None = None
    bounds: Bounds = field(default=Bounds())
    check_every: int = field(default=1, metadata=STATIC)
    min_scale: float = field(default=1 / 16, metadata=STATIC)
    observe: bool = field(default=False, metadata=STATIC)
    measurements: Mapping[str, Measurement] = field(default_factory=dict, kw_only=True)
    """Canaries of your own, by name."""
    peak_growth: float = field(default=2.0, kw_only=True, metadata=STATIC)
    """What a refused spike multiplies the peak by, so that a lasting rise gets through at last."""
    patience: int = field(default=100, kw_only=True, metadata=STATIC)
    """The run halts once this many steps in a row were not finite."""
    warn: bool = field(default=True, kw_only=True, metadata=STATIC)
    """Whether to give a `GuardWarning` on halting or refusing many steps, by a host callback."""

    def __post_init__(self) -> None:
        if min(self.check_every, self.patience) < 1 or not 0 < self.min_scale <= 1:
            raise InputError(
                "a guard needs check_every >= 1, patience >= 1 and min_scale in (0, 1]"
            )
        if not self.peak_growth >= 1:
            raise InputError(f"peak_growth must be at least 1, not {self.peak_growth}")
        if isinstance(self.anchors, Mapping | Measurement):
            raise InputError('give measurements by name, as in measurements={"loss": ...}')

    def init(self, params: Any, model_state: Any = None) -> GuardState:
        """`model_state` is what changes without gradients, such as batch statistics."""
        teach_flax_to_serialise()
        start = Trainable(params, self.optimizer.init(params), model_state)
        state = GuardState(
            current=start,
            accepted=start,
            step=jnp.int32(0),
            scale=jnp.float32(1),
            gradient_peak=jnp.float32(0),
            refusals_by_reason=jnp.zeros(len(Reason), jnp.int32),
            last_refusal=self._unmeasured(),
            worst=jnp.asarray(NOTHING_SEEN),
            halted=jnp.bool_(False),
            dropped=jnp.int32(0),
            **self._baselines(start),
        )
        # No buffer may appear twice, or belong to the caller, if the state is to be donated.
        return jax.tree.map(jnp.copy, alike(params, as_arrays(state)))

    def refresh(self, state: GuardState) -> GuardState:
        """Make the last accepted state the baseline of every canary, as if training began there.

        For targets that move, call it on a guard that holds the new anchors or measurements.
        """
        return replace(state, **jax.tree.map(jnp.copy, self._baselines(as_arrays(state.accepted))))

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
        return take_step(self, state, grads, loss, check, model_state, extra_args)[:2]

    def explain(self, state: GuardState, decode: Callable[[int], str] | None = None) -> str:
        """Why the latest refusal happened. `decode` gives a token's text. Reads from the device.

        A state from `vmap` gives a line for each run.
        """
        runs = jnp.shape(state.step)

        def of_run(index: tuple[int, ...]) -> str:
            def own(tree: Any) -> Any:
                return jax.tree.map(lambda x: np.asarray(x)[index] if np.ndim(x) else x, tree)

            verdict, bounds = own(state.last_refusal), own(self.bounds)
            limits = {
                name: replace(m, lower=own(m.lower), upper=own(m.upper))
                for name, m in self.measurements.items()
            }
            cause = explain_measurement(verdict, limits) or explain(
                verdict, rules_of(bounds), lambda _, at: self._place(at), decode
            )
            dropped = int(own(state.dropped))
            return f"{cause}. {lasting_fault(dropped)}" if dropped > 1 else cause

        lines = (f"run {', '.join(map(str, i))}: {of_run(i)}" for i in np.ndindex(runs))
        return "\n".join(lines) if runs else of_run(())

    def suggest_bounds(self, state: GuardState, margin: float = 1.5) -> Bounds:
        """Bounds `margin` times as wide as the worst that a healthy run has shown so far."""
        utility, retention, drift, spike = over_runs(state.worst)
        if math.isnan(spike if self.anchors is None else drift) or margin < 1:
            raise InputError("suggesting bounds needs a completed check and a margin of at least 1")

        def floor(lowest: float, expected: jax.Array | None) -> float | None:
            if expected is None or math.isnan(lowest) or not (expected >= 0).any():
                return None
            # Always room for one loss more than was seen.
            return max(margin * min(lowest, 0) - 1 / int((expected >= 0).sum()), -1)

        bounds = self.bounds
        if not math.isnan(spike):
            bounds = replace(bounds, spike=max(margin * spike, _LEAST_SUGGESTED_SPIKE))
        if self.anchors is None:
            return bounds
        return replace(
            bounds,
            retention=floor(retention, self.anchors.labels) or bounds.retention,
            drift=margin * drift or bounds.drift,
            utility=floor(utility, self.anchors.probes) or bounds.utility,
        )

    def _place(self, position: int) -> str:
        assert self.anchors is not None
        return self.anchors.place(position)

    def _unmeasured(self) -> Verdict:
        findings = {name: Finding.empty() for name in sorted(self.measurements)}
        return replace(Verdict.unmeasured(), measurements=findings)

    def _watched(self) -> tuple[str, ...]:
        anchors, spike = self.anchors, self.bounds.spike
        measured = {
            "utility": anchors is not None and anchors.probes is not None,
            "retention": anchors is not None,
            "drift": anchors is not None,
            "spike": self.observe or not is_number(spike) or spike != math.inf,
        }
        return tuple(name for name, is_measured in measured.items() if is_measured)

    def _baselines(self, start: Trainable) -> dict[str, Any]:
        """The fields of the state that the canaries compare with."""
        for name in METRIC_NAMES & self.measurements.keys():
            raise InputError(f"the guard reports {name!r} itself; rename your measurement")
        if not jax.tree.leaves(start.params):
            # `optax.tree_map_params` starts from a placeholder. A leaf tells it "no parameters".
            marks = ("accepted_features", "start_predicted", "start_correct")
            own = {name: m.compare and 0 for name, m in self.measurements.items()}
            return dict.fromkeys(marks, self.anchors and 0) | {"baselines": own}
        features = predicted = correct = None
        if (anchors := self.anchors) is not None:
            check_shapes(anchors)
            features = anchors.remember(start.variables)
            sight = anchors.look(start.variables, features, start.variables, features)  # type: ignore[arg-type]
            check_values(anchors, sight)
            labels, predicted = whole(anchors.labels).ravel().astype(jnp.int32), sight.candidate
            correct = (labels >= 0) & (predicted == labels)
        own = {name: baseline_of(name, m, start.variables) for name, m in self.measurements.items()}
        return {
            "accepted_features": features,
            "start_predicted": predicted,
            "start_correct": correct,
            "baselines": own,
        }

    def _check(self, state: GuardState) -> tuple[GuardState, Verdict]:
        features, verdict = None, Verdict.unmeasured()
        if self.anchors is not None:
            features = self.anchors.remember(state.current.variables)
            verdict = judge_anchors(self.anchors, self.bounds, state, features)
        verdict, baselines = judge_measurements(self.measurements, state, verdict)
        passed = (verdict.reason == Reason.NONE.value) | self.observe
        state = _if_true(~passed, lambda s: replace(s, current=s.accepted), state)
        features, baselines = tree_where(
            passed, (features, baselines), (state.accepted_features, state.baselines)
        )
        kept = {"accepted": state.current, "accepted_features": features, "baselines": baselines}
        return replace(state, **kept), verdict


def has_canaries(guard: Guard) -> bool:
    return guard.anchors is not None or bool(guard.measurements)


def blank_report(guard: Guard) -> StepReport:
    """A report from before the first step."""
    zero, no = jnp.float32(0), jnp.bool_(False)
    return StepReport(
        zero, no, guard._unmeasured(), zero + 1, zero - 1, jnp.bool_(False), guard._watched()
    )


def take_step(
    guard: Guard,
    state: GuardState,
    grads: Any,
    loss: jax.Array,
    check: jax.Array | bool,
    model_state: Any,
    extra_args: dict[str, Any],
) -> Step:
    """The one implementation behind `Guard.update` and `guarded`."""
    state = as_arrays(state)
    for name, value in (("state.step", state.step), ("check", check)):
        expect_shape(name, value, (), meaning="use vmap for several runs")
    for bound in jax.tree.leaves(guard.bounds):
        expect_shape("a bound", bound, (), meaning="use vmap for several runs")
    guard = replace(guard, bounds=as_arrays(guard.bounds))
    updates, candidate, finite = propose_updates(
        guard.optimizer, state.current, grads, loss, state.scale, model_state, extra_args
    )
    spike, spiked, peak = _watch_gradient(guard, state.gradient_peak, grads, finite)
    taken = (finite & ~spiked | guard.observe) & ~state.halted
    # Selecting, not masking: NaN times zero is NaN, and a zero gradient still moves Adam.
    current = tree_where(taken, candidate, state.current)
    accepted = _following(state.accepted, state.current, candidate)
    state = replace(
        state, current=current, accepted=accepted, step=state.step + 1, gradient_peak=peak
    )

    due = ((state.step % guard.check_every == 0) | check) & ~state.halted
    verdict = guard._unmeasured()
    if has_canaries(guard):
        state, verdict = _if_true(due, lambda s: guard._check(s[0]), (state, verdict))
    else:
        state = replace(state, accepted=current)
    undone = (verdict.reason != Reason.NONE.value) & (not guard.observe)
    verdict = verdict.overruled(spiked, Reason.OUTSIDE_BOUNDS)
    verdict = verdict.overruled(~finite, Reason.NON_FINITE_MEASUREMENT)
    following = _tallied(guard, state, verdict, due, spike, finite, undone | spiked)
    verdict = replace(
        verdict,
        reason=jnp.where(state.halted, state.last_refusal.reason, verdict.reason),
        canary=jnp.where(state.halted, state.last_refusal.canary, verdict.canary),
    )
    report = StepReport(loss, due, verdict, state.scale, spike, following.halted, guard._watched())
    return Step(alike(taken, following), report, updates, taken, undone)


def _watch_gradient(
    guard: Guard, peak: jax.Array, grads: Any, finite: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The norm's ratio to the recent peak or else -1, whether that is too high, the next peak."""
    if "spike" not in guard._watched():
        return jnp.float32(-1), jnp.bool_(False), jnp.where(finite, _PEAK_DECAY * peak, peak)
    squares = [jnp.square(abs(g).astype(jnp.float32)).sum() for g in jax.tree.leaves(grads)]
    norm = jnp.sqrt(jnp.stack(squares).sum())
    known = finite & (peak > 0)
    spike = jnp.where(known, norm / jnp.where(known, peak, 1), -1)
    spiked = spike > jnp.float32(guard.bounds.spike)
    refused = jnp.where(spiked, guard.peak_growth * peak, peak)
    return spike, spiked, jnp.where(finite & ~spiked, jnp.fmax(norm, _PEAK_DECAY * peak), refused)


def _tallied(
    guard: Guard,
    state: GuardState,
    verdict: Verdict,
    due: jax.Array,
    spike: jax.Array,
    finite: jax.Array,
    too_far: jax.Array,
) -> GuardState:
    """Count the verdict, and back off or recover. A smaller step is no cure for a NaN."""
    refused = (verdict.reason != Reason.NONE.value) & ~state.halted
    backing_off = refused & too_far & (not guard.observe)
    dropped = jnp.where(state.halted, state.dropped, jnp.where(finite, 0, state.dropped + 1))
    hopeless = (dropped >= guard.patience) & (not guard.observe)
    recovered = jnp.where(due, jnp.minimum(state.scale * _RECOVERY, 1), state.scale)
    counted = refused & (jnp.arange(len(Reason), dtype=jnp.int32) == verdict.reason)
    following = replace(
        state,
        dropped=dropped,
        scale=jnp.where(backing_off, jnp.maximum(state.scale / 2, guard.min_scale), recovered),
        refusals_by_reason=state.refusals_by_reason + counted.astype(jnp.int32),
        last_refusal=tree_where(refused, verdict, state.last_refusal),
        worst=worsened(state.worst, [verdict.utility, verdict.retention, verdict.drift, spike]),
        halted=state.halted | hopeless | backing_off & (state.scale <= guard.min_scale),
    )
    if guard.observe or not guard.warn:
        return following
    return replace(following, halted=sounded(state.halted, refused, *counts_of(following)))
