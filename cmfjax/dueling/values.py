"""Scalar and quantile heads, whose centered streams are returns and not logits.

The last axis holds `N` quantiles at evenly spaced levels (Dabney et al. 2018). A scalar head has 1.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from cmfjax.dueling.checks import Branches, check_streams, expect_shape, per_sample
from cmfjax.dueling.distribution import Streams, chosen_logits, q_logits
from cmfjax.dueling.losses import Loss, loss_of_taken
from cmfjax.dueling.selection import Legal
from cmfjax.dueling.targets import checked_pair, next_actions
from cmfjax.errors import InputError


def mean_q(value: ArrayLike, advantages: Sequence[ArrayLike]) -> Branches:
    """The mean of each action's quantiles: one `[..., A_d]` for each branch."""
    return tuple(returns.mean(-1) for returns in q_logits(value, advantages))


def double_q_returns(
    online: Streams, target: Streams, reward: ArrayLike, discount: ArrayLike, *, legal: Legal = None
) -> Branches:
    """As `double_q_target`, but the returns themselves: one `[..., N]` for each branch."""
    picker, (value, advantages) = checked_pair(online, target)
    reward = per_sample("reward", reward, value.shape[:-1])[..., None]
    discount = per_sample("discount", discount, value.shape[:-1], 0, 1)[..., None]
    actions = next_actions(mean_q(*picker), legal, discount == 0)
    futures = (chosen_logits(value, own, actions[..., i]) for i, own in enumerate(advantages))
    returns = (reward + jnp.where(discount == 0, 0, discount * future) for future in futures)
    return lax.stop_gradient(tuple(returns))


def td_loss(
    value: ArrayLike,
    advantages: Sequence[ArrayLike],
    actions: ArrayLike,
    targets: Sequence[ArrayLike],
    weights: ArrayLike = 1.0,
    *,
    huber: float = math.inf,
) -> Loss:
    """For a scalar head: half the squared error, which grows linearly beyond `huber`."""
    value, cost = check_streams(value, advantages)[0], _huber(huber)
    expect_shape("value", value, (..., 1), meaning="a scalar head's; or use quantile_loss")
    return loss_of_taken(
        lambda taken, target: cost(target - taken)[..., 0],
        *(value, advantages, actions, targets, weights),
    )


def quantile_loss(
    value: ArrayLike,
    advantages: Sequence[ArrayLike],
    actions: ArrayLike,
    targets: Sequence[ArrayLike],
    weights: ArrayLike = 1.0,
    *,
    huber: float = 1.0,
) -> Loss:
    """Quantile regression: a sum over the quantiles, of a mean over the targets."""
    cost = _huber(huber)

    def compare(taken: jax.Array, target: jax.Array) -> jax.Array:
        errors, count = target[..., None, :] - taken[..., None], taken.shape[-1]
        levels = (lax.broadcasted_iota(errors.dtype, errors.shape, errors.ndim - 2) + 0.5) / count
        return (jnp.where(errors < 0, 1 - levels, levels) * cost(errors)).mean(-1).sum(-1)

    return loss_of_taken(compare, value, advantages, actions, targets, weights)


def _huber(limit: float) -> Callable[[jax.Array], jax.Array]:
    """With a `limit` of 0 it is the absolute error."""
    if not limit >= 0:
        raise InputError(f"huber must be at least 0, not {limit}")

    def cost(error: jax.Array) -> jax.Array:
        near = jnp.minimum(abs(error), limit)
        return near * (abs(error) - near / 2)

    return cost if limit else jnp.abs
