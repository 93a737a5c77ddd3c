"""The strict profile's update: all five canaries, on every step, against the step before."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from optax.tree_utils import tree_where

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.training import metrics
from cmfjax.training.canaries import Canary, Verdict
from cmfjax.training.candidate import Trainable, propose, tree_bytes
from cmfjax.training.explanations import explain
from cmfjax.training.metrics import Reason, Sight
from cmfjax.training.strict import words
from cmfjax.training.strict.attention import Forward, view_logits
from cmfjax.training.strict.fields import require, require_words
from cmfjax.training.strict.ports import (
    Ports,
    advance,
    coordinates,
    were_gathered_from,
    were_selected_at,
)
from cmfjax.training.strict.records import CANARY
from cmfjax.training.strict.resources import Budget, judge_exactly
from cmfjax.training.strict.roster import Roster
from cmfjax.training.thresholds import tabulate


@pytree
class StrictState:
    """An accepted update changes all of it at once, and a refusal none of it."""

    current: Trainable
    generation: jax.Array
    coordinates: jax.Array

    @property
    def params(self) -> Any:
        return self.current.params


@pytree
class StrictGuard:
    """Wraps an optax optimiser in the canaries of a roster. A pytree, like `Guard`."""

    optimizer: optax.GradientTransformation = field(metadata=STATIC)
    forward: Forward = field(metadata=STATIC)
    roster: Roster
    model_work: int = field(metadata=STATIC)
    """The most units of work that the model declares for one update."""

    def __post_init__(self) -> None:
        require_words(self, "model_work")
        require(self.model_work, "model_work must be above 0")

    def init(self, params: Any, start: jax.Array | None = None) -> StrictState:
        """`start` comes from `coordinates`, and is the first row by default."""
        current = Trainable(params, self.optimizer.init(params))
        state = StrictState(current, words.widen(0), coordinates() if start is None else start)
        return jax.tree.map(jnp.copy, state)

    def update(
        self,
        state: StrictState,
        grads: Any,
        loss: jax.Array,
        ports: Ports,
        *,
        generation: jax.Array | None = None,
        work: jax.Array | None = None,
        **extra_args: Any,
    ) -> tuple[StrictState, Verdict]:
        """Publish the candidate if the verdict's reason is 0, and otherwise change nothing.

        Args:
            generation: The `state.generation` that gave `grads`. By default they count as stale
                unless `ports` were selected at `state.coordinates`, which every update moves on.
            work: The model's work as a 64-bit word, if it was counted. By default, as declared.
        """
        roster, one = self.roster, jnp.float32(1)
        shapes = ports.kinds.shape, (len(ports.roster_rows), roster.columns.kinds.shape[1])
        require(shapes[0] == shapes[1], "the ports are {}, and should be {}".format(*shapes))
        candidate, finite = propose(
            self.optimizer, state.current, grads, loss, one, None, extra_args
        )
        declared = jnp.asarray(words.to_words(self.model_work))
        work = declared if work is None else work
        if generation is None:
            is_fresh = were_selected_at(ports, state.coordinates)
        else:
            is_fresh = (generation == state.generation).all()
        blocked = metrics.first_reason(
            (~were_gathered_from(ports, roster) | words.is_zero(work), Reason.INCOMPLETE_OPERANDS),
            (~jnp.asarray(is_fresh), Reason.GENERATION_MISMATCH),
        )
        tensors = len(jax.tree.leaves(state.params))
        receipts = words.to_words((32 * tensors + 464) * (2 + 2 * tensors))
        tally, carried = words.add(work, jnp.asarray(receipts))
        tally = jnp.where(carried, ~jnp.uint32(0), tally)

        window = ports.kinds.shape[1]
        memory = tree_bytes((state, candidate, grads, roster, ports))
        limits = tabulate(roster.rules, window)
        rows = roster.canary_rows
        utility, retention, drift, goal = self._look(state.params, candidate.params, rows)
        labels = roster.columns.retention_labels[rows[1]]

        def answers(canary: Canary) -> jax.Array:
            at = CANARY.get(roster.canaries[canary - 1], "obligation_positions")[:, 0]
            return jnp.full(window, -1, jnp.int32).at[at].set(roster.answers)

        probes, goals = answers(Canary.SYMBOLIC_UTILITY), answers(Canary.GOAL_CHAIN)
        measured = [
            metrics.symbolic_utility(utility, probes, limits.utility, roster.witnessed),
            metrics.retained_behavior(retention, labels, roster.protected, limits.retention),
            metrics.logit_drift(drift, roster.columns.kinds[rows[2]] != 0, limits.drift),
            metrics.goal_chain(goal, goals, roster.witnessed),
        ]
        overflowed = carried | words.less(declared, work)
        verdict = judge_exactly(
            measured, Budget.of(roster.rules, memory), tally, overflowed, blocked
        )
        unnoticed = ~finite & (verdict.reason == Reason.NONE)
        verdict = verdict.overruled(unnoticed, Reason.NON_FINITE_MEASUREMENT)
        following = words.add(state.generation, words.widen(1))[0]
        published = StrictState(candidate, following, advance(state.coordinates))
        return tree_where(verdict.reason == Reason.NONE, published, state), verdict

    def explain(self, verdict: Verdict, decode: Callable[[int], str] | None = None) -> str:
        """Why `verdict` refused. Reads from the device."""
        rows = self.roster.canary_rows
        if verdict.reason == Reason.INCOMPLETE_OPERANDS and not verdict.findings.availability.any():
            return (
                "no canary could run: the selection failed, the ports are another roster's, "
                "or the model's work is missing"
            )

        def place(canary: Canary, position: int) -> str:
            return f"row {rows[canary - 1]}, position {position}"

        return explain(verdict, self.roster.rules, place, decode)

    def _look(self, old: Any, new: Any, rows: tuple[int, ...]) -> list[Sight]:
        """The rows of the four canaries that read logits, one at a time and each only once."""

        def at(row: jax.Array) -> Sight:
            columns = jax.tree.map(lambda column: column[row][None], self.roster.columns)
            both = (view_logits(self.forward, params, columns)[0] for params in (old, new))
            return metrics.compare_logits(*both)

        distinct = sorted(set(rows[:4]))
        seen = lax.map(at, jnp.array(distinct))
        return [
            Sight(seen.baseline[i], seen.candidate[i], seen.drift[i], seen.vocabulary)
            for i in map(distinct.index, rows[:4])
        ]
