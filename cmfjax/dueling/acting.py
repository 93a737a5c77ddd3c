"""foxhunt's whole action selector, as one jitted function."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cmfjax.dueling.checks import Branches, check_indices, check_streams, expect_shape, per_sample
from cmfjax.dueling.distribution import expected_q
from cmfjax.dueling.selection import Legal, boltzmann, greedy, legal_masks, q_gap, thompson
from cmfjax.dueling.support import Atoms, branch_supports


class Selection(NamedTuple):
    """Every field is `[..., D]`."""

    actions: jax.Array
    intents: jax.Array
    """What was chosen before the gap threshold and exploration had their say."""
    gaps: jax.Array
    """As from `q_gap`."""
    convictions: jax.Array
    """The gap over the range of the legal Q values: 0 at a tie, and 1 without a close rival."""


def select_actions(
    key: jax.Array,
    value: ArrayLike,
    advantages: Sequence[ArrayLike],
    atoms: Atoms,
    *,
    epsilon: ArrayLike = 0.0,
    epsilon_scales: ArrayLike = 1.0,
    gap_threshold: ArrayLike = 0.0,
    default_action: ArrayLike = 0,
    temperature: ArrayLike = 1.0,
    boltzmann_temperature: ArrayLike = 0.0,
    legal: Legal = None,
) -> Selection:
    """`thompson` in the first branch and `boltzmann` in the others, then two overrides.

    Where the first branch's gap is below `gap_threshold`, it takes `default_action`, if that is
    legal. Branch `d` then takes a uniform legal action with the chance `epsilon *
    epsilon_scales[d]`. The other numbers may each be given for every sample.
    """
    value, branches = check_streams(value, advantages)
    batch, sizes = value.shape[:-1], [branch.shape[-2] for branch in branches]
    default = check_indices("default_action", default_action, sizes[0])
    expect_shape("default_action", default, (), batch, meaning="one action, or one for each sample")
    scales = jnp.asarray(epsilon_scales)
    expect_shape("epsilon_scales", scales, (), (len(sizes),), meaning="one number for each branch")
    return _select(
        key,
        value,
        branches,
        branch_supports(atoms, value, len(branches)),
        legal_masks(legal, tuple(branch[..., 0] for branch in branches)),
        per_sample("epsilon", epsilon, batch, 0, 1),
        per_sample("epsilon_scales", epsilon_scales, (len(sizes),), 0),
        per_sample("gap_threshold", gap_threshold, batch, 0),
        jnp.broadcast_to(default, batch),
        per_sample("temperature", temperature, batch, 0),
        per_sample("boltzmann_temperature", boltzmann_temperature, batch, 0),
    )


@jax.jit
def _select(
    key: jax.Array,
    value: jax.Array,
    branches: Branches,
    supports: Branches,
    masks: Branches,
    *settings: jax.Array,
) -> Selection:
    epsilon, scales, threshold, default, temperature, spread = settings
    draw_key, others_key, explore_key, uniform_key = jax.random.split(key, 4)
    supports = tuple(jnp.broadcast_to(support, value.shape) for support in supports)
    q = expected_q(value, branches, supports)
    intents = thompson(draw_key, value, branches[:1], supports[:1], temperature, legal=masks[:1])
    if len(branches) > 1:
        others = boltzmann(others_key, q[1:], spread, legal=masks[1:])
        intents = jnp.concatenate([intents, others], -1)

    gaps = q_gap(q, legal=masks)
    may_default = (jax.nn.one_hot(default, q[0].shape[-1], dtype=bool) & masks[0]).any(-1)
    unsure = (gaps[..., 0] < threshold.astype(gaps.dtype)) & may_default
    actions = intents.at[..., 0].set(jnp.where(unsure, default, intents[..., 0]))

    chances = jnp.stack([epsilon * scale.astype(epsilon.dtype) for scale in scales], -1)
    uniform = greedy([jnp.zeros_like(x) for x in q], legal=masks, key=uniform_key)
    actions = jnp.where(
        jax.random.uniform(explore_key, chances.shape, chances.dtype) < chances, uniform, actions
    )

    ranges = jnp.stack(list(map(_legal_range, q, masks)), -1)
    convictions = jnp.minimum(gaps / jnp.where(ranges > 0, ranges, 1), 1)
    return Selection(jnp.where(intents < 0, -1, actions), intents, gaps, convictions)


def _legal_range(q: jax.Array, mask: jax.Array) -> jax.Array:
    return q.max(-1, where=mask, initial=-jnp.inf) - q.min(-1, where=mask, initial=jnp.inf)
