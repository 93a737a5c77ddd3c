"""Choosing one action in each branch. Every selector returns int32 `[..., D]`.

A branch gets -1 where nothing can be chosen: a legal score is NaN, or a traced mask allows nothing.
"""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cmfjax.dueling.checks import (
    Branches,
    check_scores,
    check_streams,
    expect_branches,
    expect_shape,
    known,
    per_sample,
)
from cmfjax.dueling.distribution import q_quantiles
from cmfjax.dueling.support import Atoms, branch_supports
from cmfjax.errors import InputError
from cmfjax.kernels.selection import thompson_scores

Legal: TypeAlias = Sequence[ArrayLike | None] | None
"""For each branch, booleans `[A_d]` or `[..., A_d]`, or None to allow every action."""


def greedy(
    q: Sequence[ArrayLike], *, legal: Legal = None, key: jax.Array | None = None
) -> jax.Array:
    """The best legal action. Ties go to the first index, or with `key` to a random one."""
    scores = check_scores(q)
    return best_actions(scores, legal_masks(legal, scores), key)


def epsilon_greedy(
    key: jax.Array, q: Sequence[ArrayLike], epsilon: ArrayLike, *, legal: Legal = None
) -> jax.Array:
    """Each branch, on its own, takes a uniform legal action with probability `epsilon`."""
    scores = check_scores(q)
    batch = scores[0].shape[:-1]
    chance = per_sample("epsilon", epsilon, batch, 0, 1)
    explore_key, tie_key = jax.random.split(key)
    draws = jax.random.uniform(explore_key, (len(scores), *batch, 1), chance.dtype)
    explore = draws < chance[None, ..., None]
    # Exploring is a tie between all actions.
    flattened = [jnp.where(explore[index], 0, x) for index, x in enumerate(scores)]
    return greedy(flattened, legal=legal, key=tie_key)


def boltzmann(
    key: jax.Array, q: Sequence[ArrayLike], temperature: ArrayLike = 1.0, *, legal: Legal = None
) -> jax.Array:
    """Sample from `softmax(q / temperature)` over the legal actions. Temperature 0 is greedy."""
    scores = check_scores(q)
    masks = legal_masks(legal, scores)
    scale = per_sample("temperature", temperature, scores[0].shape[:-1], 0)[..., None]
    tie_key, *keys = jax.random.split(key, len(scores) + 1)
    # Measured from the best score, so that large values do not round the noise away.
    noisy = tuple(
        x - _best_score(x, mask) + scale * jax.random.gumbel(branch_key, x.shape, x.dtype)
        for x, mask, branch_key in zip(scores, masks, keys, strict=True)
    )
    return best_actions(noisy, masks, tie_key)


def thompson(
    key: jax.Array,
    value: ArrayLike,
    advantages: Sequence[ArrayLike],
    atoms: Atoms,
    temperature: ArrayLike = 1.0,
    *,
    floor: float = 0.5,
    legal: Legal = None,
    random_ties: bool = True,
) -> jax.Array:
    """The best of `(1 - t) E[Q] + t z`, with `z` drawn from each action's distribution.

    `t` is `temperature`, raised to `floor`. Draws land on atoms, so ties are common, and
    `random_ties=False` favours the first action.
    """
    value, branches = check_streams(value, advantages)
    t = jnp.maximum(per_sample("temperature", temperature, value.shape[:-1], 0), floor)
    supports = branch_supports(atoms, value, len(branches))
    tie_key, *keys = jax.random.split(key, len(branches) + 1)
    scores = [
        thompson_scores(value, x, support, jax.random.gumbel(own, x.shape, x.dtype), t)
        for x, support, own in zip(branches, supports, keys, strict=True)
    ]
    return greedy(scores, legal=legal, key=tie_key if random_ties else None)


def quantile_blend(
    value: ArrayLike,
    advantages: Sequence[ArrayLike],
    atoms: Atoms,
    readiness: ArrayLike,
    utilisation: ArrayLike = 1.0,
    *,
    full_utilisation: float = 0.5,
) -> Branches:
    """Scores for any selector, `[..., A_d]`: from q90 at readiness 0 to q10 at readiness 1.

    `utilisation` is the share of the atoms in use. The tails of a distribution on few atoms say
    little, so below `full_utilisation` the score moves linearly to the median.
    """
    if not full_utilisation > 0:
        raise InputError(f"full_utilisation must be above 0, not {full_utilisation}")
    quantiles = q_quantiles(value, advantages, atoms, (0.1, 0.5, 0.9))
    batch = quantiles[0].shape[:-2]
    caution = jnp.clip(per_sample("readiness", readiness, batch), 0, 1)[..., None]
    trust = per_sample("utilisation", utilisation, batch)[..., None] / full_utilisation
    trust = jnp.clip(trust, 0, 1)
    return tuple(
        trust * (caution * x[..., 0] + (1 - caution) * x[..., 2]) + (1 - trust) * x[..., 1]
        for x in quantiles
    )


def q_gap(q: Sequence[ArrayLike], *, legal: Legal = None) -> jax.Array:
    """The lead of the best legal action over the next, `[..., D]`. Infinite without a rival."""
    scores = check_scores(q)
    return jnp.stack(list(map(_gap, scores, legal_masks(legal, scores))), axis=-1)


def legal_masks(legal: Legal, scores: Branches, *, allow_none: bool = False) -> Branches:
    if legal is None:
        legal = (None,) * len(scores)
    expect_branches("legal", legal, len(scores))
    masks = []
    for index, (given, x) in enumerate(zip(legal, scores, strict=True)):
        name = f"legal[{index}]"
        mask = jnp.ones(x.shape[-1], bool) if given is None else jnp.asarray(given)
        expect_shape(name, mask, x.shape[-1:], x.shape, meaning="one flag for each action")
        # An additive mask of 0 and -inf would be read the wrong way round.
        if jnp.issubdtype(mask.dtype, jnp.floating):
            raise InputError(f"{name} must be booleans, true where legal, not {mask.dtype}")
        values = None if given is None or allow_none else known(given)
        if values is not None and not values.any(-1).all():
            raise InputError(f"{name} leaves a sample with no legal action")
        masks.append(jnp.broadcast_to(mask.astype(bool), x.shape))
    return tuple(masks)


@jax.jit
def best_actions(scores: Branches, masks: Branches, key: jax.Array | None) -> jax.Array:
    chosen = []
    for index, (x, mask) in enumerate(zip(scores, masks, strict=True)):
        tied = mask & (x == _best_score(x, mask))
        rank = tied.cumsum(-1)
        wanted: ArrayLike = 0
        if key is not None:
            ties = rank[..., -1:]
            wanted = jax.random.randint(jax.random.fold_in(key, index), ties.shape, 0, ties)
        answered = tied.any(-1) & ~(mask & jnp.isnan(x)).any(-1)
        chosen.append(jnp.where(answered, (rank > wanted).argmax(-1), -1))
    return jnp.stack(chosen, axis=-1).astype(jnp.int32)


def _best_score(scores: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, scores, -jnp.inf).max(-1, keepdims=True)


@jax.jit
def _gap(scores: jax.Array, mask: jax.Array) -> jax.Array:
    # By index, not with max: at a tie max shares its gradient, and the two sides would cancel.
    def leader(among: jax.Array) -> jax.Array:
        index = jnp.where(among, scores, -jnp.inf).argmax(-1)
        return jax.nn.one_hot(index, scores.shape[-1], dtype=bool)

    first = leader(mask)
    rivals = mask & ~first
    gap = jnp.where(first, scores, 0).sum(-1) - jnp.where(leader(rivals), scores, 0).sum(-1)
    return jnp.where(rivals.any(-1), gap, jnp.inf)
