"""The guard as an optax transformation, for loops that hold the parameters themselves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cmfjax.errors import InputError
from cmfjax.training.anchors import AnyAnchors
from cmfjax.training.bounds import Bounds
from cmfjax.training.candidate import Trainable
from cmfjax.training.guard import Guard, blank_report, has_canaries, take_step
from cmfjax.training.state import GuardState, StepReport
from cmfjax.training.varying import alike
from cmfjax.training.veils import unveiled, veiled


class GuardedState(NamedTuple):
    guard: GuardState
    """It holds no current parameters, and no accepted state unless steps may go unjudged."""
    report: StepReport


def _is_state(node: Any) -> bool:
    return isinstance(node, GuardedState)


def _arrays_only(params: Any) -> Any:
    """An Equinox module also has functions as leaves, where its gradient has None."""
    return jax.tree.map(lambda leaf: None if callable(leaf) else leaf, params)


@dataclass(frozen=True, eq=False)
class _Additive:
    guard: Guard

    def init(self, params: Any) -> GuardedState:
        params = _arrays_only(params)
        report = jax.tree.map(jnp.copy, alike(params, blank_report(self.guard)))
        return GuardedState(self.slim(self.guard.init(params)), report)

    def update(
        self,
        updates: Any,
        state: GuardedState,
        params: Any = None,
        *,
        check: jax.Array | bool = False,
        **extra_args: Any,
    ) -> tuple[Any, GuardedState]:
        if params is None and has_canaries(self.guard):
            raise InputError("the canaries judge parameters, so call update(grads, state, params)")
        params = _arrays_only(params)
        loss = jnp.asarray(extra_args.get("value", 0), jnp.float32).sum()
        step = take_step(
            self.guard, self.filled(state.guard, params), updates, loss, check, None, extra_args
        )
        # Adding -0.0 changes no bit of any number, while adding 0.0 turns -0.0 into 0.0.
        applied = step.taken & ~step.undone
        updates = jax.tree.map(
            lambda u: jnp.where(applied, u, -jnp.zeros((), u.dtype)), step.updates
        )
        if self._has_snapshot:
            updates = jax.tree.map(
                lambda u, goal, now: jnp.where(step.undone, (goal - now).astype(u.dtype), u),
                *(updates, step.state.accepted.params, params),
            )
        following = GuardedState(self.slim(step.state), step.report)
        return updates, alike(step.taken, following)

    @property
    def _has_snapshot(self) -> bool:
        return has_canaries(self.guard) and self.guard.check_every > 1

    def filled(self, state: GuardState, params: Any) -> GuardState:
        current = replace(state.current, params=params)
        accepted = unveiled(state.accepted) if self._has_snapshot else current
        return replace(state, current=current, accepted=accepted)

    def slim(self, state: GuardState) -> GuardState:
        accepted = state.accepted if self._has_snapshot else Trainable(None, None)
        accepted = replace(accepted, opt_state=veiled(accepted.opt_state, accepted.params))
        return replace(state, current=replace(state.current, params=None), accepted=accepted)


class Guarded(optax.GradientTransformationExtraArgs):
    """What `guarded` returns. Its methods take any tree that holds its state, such as the state of
    an `optax.chain`, a `TrainState` or the `opt_state` of an `nnx.Optimizer`.
    """

    def report(self, opt_state: Any) -> StepReport:
        """The latest step's report."""
        return _find(opt_state).report

    def metrics(self, opt_state: Any, prefix: str = "guard/") -> dict[str, jax.Array]:
        """The latest report as flat numbers, with the count of refusals so far."""
        state, report = _find(opt_state)
        return report.metrics(prefix) | {f"{prefix}refusals": state.refusals.astype(np.float32)}

    def explain(self, opt_state: Any, decode: Callable[[int], str] | None = None) -> str:
        """Why the latest refusal happened. Reads from the device."""
        return self._additive.guard.explain(_find(opt_state).guard, decode)

    def suggest_bounds(self, opt_state: Any, margin: float = 1.5) -> Bounds:
        """As `Guard.suggest_bounds`."""
        return self._additive.guard.suggest_bounds(_find(opt_state).guard, margin)

    def refresh(self, opt_state: Any, params: Any) -> Any:
        """`opt_state`, with the last accepted parameters as the baseline of every canary."""
        additive, state = self._additive, _find(opt_state)
        fresh = additive.guard.refresh(additive.filled(state.guard, _arrays_only(params)))
        leaves = jax.tree.leaves(state._replace(guard=additive.slim(fresh)))

        def refill(node: Any) -> Any:
            # The old structure brings back any wrappers that NNX put around the leaves.
            return jax.tree.unflatten(jax.tree.structure(node), leaves) if _is_state(node) else node

        return jax.tree.map(refill, opt_state, is_leaf=_is_state)

    @property
    def _additive(self) -> _Additive:
        return self.update.__self__


def _find(tree: Any) -> GuardedState:
    found = [node for node in jax.tree.leaves(tree, is_leaf=_is_state) if _is_state(node)]
    if len(found) != 1:
        raise InputError(f"this optimiser state holds {len(found)} guards; pass the part with one")

    def is_variable(node: Any) -> bool:
        return hasattr(node, "get_value")

    return jax.tree.map(
        lambda x: x.get_value() if is_variable(x) else x, found[0], is_leaf=is_variable
    )


def guarded(
    optimizer: optax.GradientTransformation,
    anchors: AnyAnchors | None = None,
    bounds: Bounds = Guard.bounds,
    **options: Any,
) -> Guarded:
    """`optimizer` under the guard. Put it last in a chain, since it judges `params + updates`.

    With no anchors or measurements it drops steps that are not finite. A refused step
    leaves every bit of the parameters and of `optimizer`'s state. With `check_every` above 1, a
    failed check restores that state exactly, and the parameters by the update `accepted - params`,
    so to rounding. State outside the optimiser, such as batch statistics, is not restored.

    `update` also takes `value`, the loss, which must be finite, and `check`, to judge this step.
    The other arguments, and their defaults, are those of `Guard`.
    """
    guard = Guard(optax.with_extra_args_support(optimizer), anchors, bounds, **options)
    additive = _Additive(guard)
    return Guarded(additive.init, additive.update)
