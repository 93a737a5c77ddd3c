"""The sums that a dueling head's diagnostics take over one branch, in one pass."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.kernels.dispatch import Impl, picks_kernel, takes
from cmfjax.kernels.dueling import MOST_ACTIONS, centered
from cmfjax.kernels.mosaic import LANES, over_samples, span


class Moments(NamedTuple):
    """One value for each sample."""

    mean: jax.Array
    """Of the advantages, before centering."""
    variance: jax.Array
    """Of the centered advantages."""
    action_means: jax.Array
    """`[..., A]`: each action's centered advantage, averaged over the atoms."""


@partial(jax.jit, static_argnames="impl")
def advantage_moments(advantage: jax.Array, *, impl: Impl = "auto") -> Moments:
    """From `[..., A, Z]`. It passes no gradient."""
    *batch, actions, _ = advantage.shape
    advantage = lax.stop_gradient(advantage)
    if picks_kernel("advantage_moments", impl, actions <= MOST_ACTIONS and takes(advantage)):
        return Moments(*over_samples(_sum_moments, batch, [(), (), (actions,)], advantage))
    offsets = centered(advantage)
    return Moments(advantage.mean((-2, -1)), (offsets**2).mean((-2, -1)), offsets.mean(-1))


def _sum_moments(block: jax.Array, _: jax.Array, *refs: Any) -> None:
    advantage, means, variances, action_means = refs
    samples, (actions, count, _) = span(block * LANES, LANES), advantage.shape

    def add_atom(atom: jax.Array, sums: Any) -> Any:
        total, squares, by_action = sums
        each = [advantage[action, atom, samples] for action in range(actions)]
        mean = reduce(jnp.add, each) / actions
        offsets = [own - mean for own in each]
        squared = reduce(jnp.add, [offset * offset for offset in offsets])
        return total + mean, squares + squared, list(map(jnp.add, by_action, offsets))

    zeros = jnp.zeros(LANES, jnp.float32)
    total, squares, by_action = lax.fori_loop(0, count, add_atom, (zeros, zeros, [zeros] * actions))
    means[samples], variances[samples] = total / count, squares / (actions * count)
    for action, summed in enumerate(by_action):
        action_means[action, samples] = summed / count
