"""The categorical loss, its importance weights, and the barrier that keeps actions apart."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cmfjax.dueling.checks import (
    as_float,
    check_actions,
    check_streams,
    expect_branches,
    expect_shape,
    known,
    per_sample,
)
from cmfjax.dueling.distribution import chosen_logits
from cmfjax.dueling.selection import Legal, q_gap
from cmfjax.errors import InputError


class Loss(NamedTuple):
    """A pair, so a function that returns it fits `jax.grad(..., has_aux=True)`."""

    mean: jax.Array
    """The weighted mean over the batch."""
    per_sample: jax.Array
    """Unweighted, for replay priorities."""


def categorical_loss(
    value: ArrayLike,
    advantages: Sequence[ArrayLike],
    actions: ArrayLike,
    targets: Sequence[ArrayLike],
    weights: ArrayLike = 1.0,
) -> Loss:
    """Cross-entropy of the taken actions' distributions against `targets`, averaged over branches.

    `targets` holds one `[..., Z]` of probabilities for each branch, as `double_q_target` gives.
    """

    def cross_entropy(logits: jax.Array, target: jax.Array) -> jax.Array:
        return -(target * jax.nn.log_softmax(logits)).sum(-1)

    return loss_of_taken(cross_entropy, value, advantages, actions, targets, weights)


def loss_of_taken(
    compare: Callable[[jax.Array, jax.Array], jax.Array],
    value: ArrayLike,
    advantages: Sequence[ArrayLike],
    actions: ArrayLike,
    targets: Sequence[ArrayLike],
    weights: ArrayLike,
) -> Loss:
    """`compare` takes the taken action's centered output and its target, both `[..., Z]`."""
    value, branches = check_streams(value, advantages)
    batch = value.shape[:-1]
    actions = check_actions(actions, batch, [branch.shape[-2] for branch in branches])
    weights = per_sample("weights", weights, batch, 0)
    expect_branches("targets", targets, len(branches))
    losses = []
    for index, (branch, target) in enumerate(zip(branches, map(as_float, targets), strict=True)):
        expect_shape(f"targets[{index}]", target, value.shape, meaning="the shape of value")
        losses.append(compare(chosen_logits(value, branch, actions[..., index]), target))
    each = jnp.stack(losses).mean(0)
    return Loss((weights * each).mean(), each)


def importance_weights(probabilities: ArrayLike, exponent: ArrayLike = 1.0) -> jax.Array:
    """`p ** -exponent`, scaled so that the batch's largest is 1 (Schaul et al. 2016).

    `probabilities` are the samples' chances of being drawn, or anything proportional to them.
    """
    if (values := known(probabilities)) is not None and not (values > 0).all():
        raise InputError("probabilities must be above 0, since these samples were drawn")
    chances = as_float(probabilities)
    return (chances.min() / chances) ** per_sample("exponent", exponent, chances.shape, 0)


def gap_barrier(
    q: Sequence[ArrayLike], health: ArrayLike = 1.0, *, gap: float = 0.05, legal: Legal = None
) -> jax.Array:
    """How far each branch's Q gap falls short of `gap * health`, `[..., D]`.

    Its gradient parts the two best legal actions, even when they are exactly tied.
    """
    found = q_gap(q, legal=legal)
    required = gap * per_sample("health", health, found.shape[:-1], 0)
    return jax.nn.relu(required[..., None] - found)
