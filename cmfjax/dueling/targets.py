"""What the chosen action's distribution should become: n-step returns and double-Q targets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from cmfjax.dueling.checks import Branches, as_float, check_streams, expect_shape, per_sample
from cmfjax.dueling.distribution import Streams, chosen_logits, expected_q
from cmfjax.dueling.projection import project_together
from cmfjax.dueling.selection import Legal, best_actions, legal_masks
from cmfjax.dueling.support import Atoms, branch_supports, is_per_branch
from cmfjax.errors import InputError


class NStep(NamedTuple):
    reward: jax.Array
    discount: jax.Array
    last: jax.Array
    """The last step used. Bootstrap from the state that this step led to."""


def n_step_return(
    rewards: ArrayLike, discounts: ArrayLike, truncated: ArrayLike | None = None
) -> NStep:
    """Fold windows of consecutive steps, `[..., N]`, into one transition each.

    A discount of 0 marks a terminal step. `truncated` marks a step after which the episode was cut
    off, as by a time limit: the window stops there too, but still bootstraps.
    """
    rewards = as_float(rewards)
    expect_shape("rewards", rewards, (..., None), meaning="steps along the last axis")
    if not rewards.shape[-1]:
        raise InputError("rewards holds no step; a window needs at least one")
    discounts = per_sample("discounts", discounts, rewards.shape, 0, 1)
    ends = discounts == 0
    if truncated is not None:
        truncated = jnp.asarray(truncated, bool)
        expect_shape("truncated", truncated, rewards.shape, meaning="one flag for each reward")
        ends |= truncated
    used = ends.cumsum(-1, dtype=jnp.int32) == ends.astype(jnp.int32)
    after = jnp.where(used, discounts, 1).cumprod(-1)
    before = jnp.concatenate([jnp.ones_like(after[..., :1]), after[..., :-1]], axis=-1)
    last = used.sum(-1, dtype=jnp.int32) - 1
    return NStep(jnp.where(used, before * rewards, 0).sum(-1), after[..., -1], last)


def checked_pair(online: Streams, target: Streams) -> tuple[Streams, Streams]:
    first, second = (Streams(*check_streams(*streams)) for streams in (online, target))
    shapes = [[list(x.shape) for x in streams.advantages] for streams in (first, second)]
    if shapes[0] != shapes[1]:
        raise InputError(f"online has advantages of shapes {shapes[0]}, but target {shapes[1]}")
    return first, second


def next_actions(q: Branches, legal: Legal, terminal: jax.Array) -> jax.Array:
    masks = tuple(mask | terminal for mask in legal_masks(legal, q, allow_none=True))
    return best_actions(q, masks, None)


def double_q_target(
    online: Streams,
    target: Streams,
    atoms: Atoms,
    reward: ArrayLike,
    discount: ArrayLike,
    *,
    legal: Legal = None,
    next_atoms: Atoms | None = None,
) -> Branches:
    """Target probabilities on `atoms`, one `[..., Z]` for each branch. No gradient passes.

    Both networks' streams, `legal` and `next_atoms` (if it differs from `atoms`) describe the next
    state. `online` picks each branch's action and `target` values it (van Hasselt et al. 2016);
    pass the same streams twice for plain Q-learning. A terminal step's target is its reward alone.
    """
    picker, (value, advantages) = checked_pair(online, target)
    batch, branches = value.shape[:-1], len(advantages)
    reward = per_sample("reward", reward, batch)[..., None]
    discount = per_sample("discount", discount, batch, 0, 1)[..., None]
    next_atoms = atoms if next_atoms is None else next_atoms
    supports = branch_supports(atoms, value, branches)
    next_supports = branch_supports(next_atoms, value, branches, "next_atoms")

    actions = next_actions(expected_q(*picker, next_atoms), legal, discount == 0)
    # A terminal step has no next state, so whatever the networks gave for it, even NaN, is unused.
    terminal = discount == 0
    probs = [
        jax.nn.softmax(jnp.where(terminal, 0, chosen_logits(value, advantage, actions[..., index])))
        for index, advantage in enumerate(advantages)
    ]

    def onto_support(index: int, stacked: jax.Array) -> jax.Array:
        future = jnp.where(terminal, 0, discount * next_supports[index])
        return project_together(reward + future, stacked, supports[index])

    if is_per_branch(atoms) or is_per_branch(next_atoms):
        projected = [onto_support(index, p[..., None])[..., 0] for index, p in enumerate(probs)]
    else:
        projected = list(jnp.unstack(onto_support(0, jnp.stack(probs, axis=-1)), axis=-1))
    return lax.stop_gradient(tuple(projected))
