"""The objective's value: nine terms over eight groups, each divided by its number of rows."""

from dataclasses import dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.training.losses import labelled_mean, token_nll
from cmfjax.training.strict import words
from cmfjax.training.strict.objective import GroupKind
from cmfjax.training.strict.ports import Ports, Status
from cmfjax.training.strict.records import GROUP, OBJECTIVE, ORIGIN, ROSTER_ROW
from cmfjax.training.strict.roster import Roster
from cmfjax.training.strict.rows import Transition


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Policy:
    """The sampled components of each row's episode. Anchors' entries are ignored."""

    log_probabilities: jax.Array
    """`[rows, components]`: of each choice, under the parameters being trained."""
    baselines: jax.Array
    """`[rows, components]`: the critic's estimates of the return."""
    free: jax.Array
    """`[rows, components]`: true where more than one choice was legal."""
    edits: jax.Array
    """`[rows, components]`: true at the edits that solved the task."""
    returns: jax.Array
    costs: jax.Array
    importance: jax.Array
    """`[rows]`, like `returns` and `costs`: the product of the probability ratios."""


class Terms(NamedTuple):
    """In the order of the coefficients, and before they are applied."""

    masked: jax.Array
    autoregressive: jax.Array
    semantic: jax.Array
    edit: jax.Array
    execution: jax.Array
    retention: jax.Array
    actor: jax.Array
    critic: jax.Array
    cost: jax.Array


def _members(ports: Ports, kind: GroupKind) -> tuple[jax.Array, jax.Array]:
    """Which rows are in the group, and its denominator."""
    groups, members = ports.objective_groups, ports.objective_group_members[:, 0]
    group = groups[jnp.argmax(GROUP.small(groups, "kind") == kind)]
    place = jnp.arange(len(members)) - GROUP.small(group, "member_offset")
    listed = (place >= 0) & (place < GROUP.small(group, "member_count"))
    inside = jnp.zeros(len(ports.kinds), bool).at[members].max(listed)
    return inside & (ports.status == Status.OK), GROUP.small(group, "denominator")


def _group_mean(ports: Ports, kind: GroupKind, by_row: jax.Array) -> jax.Array:
    inside, denominator = _members(ports, kind)
    return jnp.where(inside, by_row, 0).sum() / denominator


def _squared_errors(policy: Policy) -> jax.Array:
    error = lax.stop_gradient(policy.returns)[:, None] - policy.baselines
    return (jnp.where(policy.free, error, 0) ** 2).sum(1)


def critic_terms(roster: Roster, policy: Policy) -> tuple[jax.Array, jax.Array]:
    """Each actor group member's share of the critic's loss, and their sum in that order."""
    chex.assert_shape([policy.baselines, policy.free], (len(roster), None))
    members = jax.tree.map(lambda rows: rows[jnp.array(roster.actor_rows)], policy)
    terms = _squared_errors(members).astype(jnp.float32) / len(roster.actor_rows)
    return terms, lax.scan(lambda total, term: (total + term, None), jnp.float32(0), terms)[0]


def _policy_terms(ports: Ports, policy: Policy) -> tuple[jax.Array, ...]:
    """Edit, actor, critic and cost."""
    per_component = [policy.log_probabilities, policy.baselines, policy.free, policy.edits]
    chex.assert_shape(per_component, (len(ports.kinds), policy.free.shape[-1]))
    chex.assert_shape([policy.returns, policy.costs, policy.importance], (len(ports.kinds),))
    origins = ROSTER_ROW.get(ports.roster_rows, "origin")
    proposals = ORIGIN.small(origins, "transition") == Transition.PROPOSAL
    # Cleared first, so that NaN in an ignored row cannot reach the gradients.
    policy = jax.tree.map(lambda x: jax.vmap(jnp.where)(proposals, x, jnp.zeros_like(x)), policy)
    log_p, weight = policy.log_probabilities, lax.stop_gradient(policy.importance)
    advantage = lax.stop_gradient(policy.returns)[:, None] - policy.baselines
    spent = lax.stop_gradient(policy.costs) / words.to_float(
        OBJECTIVE.get(ports.objective, "cost_cap")
    )
    by_row = (
        -weight * (lax.stop_gradient(advantage) * log_p).sum(1),
        _squared_errors(policy),
        weight * spent * log_p.sum(1),
    )
    edit = _group_mean(ports, GroupKind.EDIT, -jnp.where(policy.edits, log_p, 0).sum(1))
    return edit, *(_group_mean(ports, GroupKind.ACTOR_CRITIC_COST, term) for term in by_row)


def objective_loss(
    ports: Ports, logits: jax.Array | None, policy: Policy | None = None
) -> tuple[jax.Array, Terms]:
    """The weighted total and its terms, for `logits` from `view_logits`.

    Without `policy`, its four terms are 0, and without `logits` the other five. After a failed
    selection, every term is.
    """
    masked, ar, semantic, execution, retention = (
        jnp.zeros(5, jnp.float32) if logits is None else _language_terms(ports, logits)
    )
    edit, actor, critic, cost = _policy_terms(ports, policy) if policy else jnp.zeros(4)
    terms = Terms(masked, ar, semantic, edit, execution, retention, actor, critic, cost)
    bits = OBJECTIVE.get(ports.objective, "coefficient_bits")[:, 0]
    return (lax.bitcast_convert_type(bits, jnp.float32) * jnp.stack(terms)).sum(), terms


def _language_terms(ports: Ports, logits: jax.Array) -> tuple[jax.Array, ...]:
    chex.assert_shape(logits, (*ports.kinds.shape, None))
    logits = logits.astype(jnp.float32)
    row_means = jax.vmap(labelled_mean)

    def mean_nll(labels: jax.Array) -> jax.Array:
        return row_means(token_nll(logits, labels), labels)

    masked = (ports.mask_weights * token_nll(logits, ports.mask_labels)).sum(1)
    branch_nll = token_nll(logits, ports.branch_labels)
    branches = [row_means(branch_nll, jnp.where(ports.branch_ids == b, 0, -1)) for b in range(3)]
    answers = mean_nll(ports.retention_labels)
    return (
        _group_mean(ports, GroupKind.MASKED_LANGUAGE, masked),
        _group_mean(ports, GroupKind.AUTOREGRESSIVE_LANGUAGE, mean_nll(ports.ar_labels)),
        _group_mean(ports, GroupKind.SEMANTIC, jnp.stack(branches).mean(0)),
        _group_mean(ports, GroupKind.EXECUTION, answers),
        _group_mean(ports, GroupKind.RETENTION_LANGUAGE, answers)
        + _group_mean(ports, GroupKind.RETENTION_SYMBOLIC, answers),
    )
