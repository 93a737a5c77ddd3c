"""How much of the support a head's distributions use."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jax.typing import ArrayLike

from cmfjax.dueling.checks import Branches, per_sample
from cmfjax.dueling.distribution import q_logits


class AtomStatistics(NamedTuple):
    """For each sample, the mean over the actions of all branches."""

    utilisation: jax.Array
    """The share of the atoms in use, from 1 / Z to 1. `quantile_blend` takes it."""
    entropy: jax.Array
    """In nats."""


def atom_statistics(
    value: ArrayLike, advantages: Sequence[ArrayLike], *, threshold: ArrayLike = 0.5
) -> AtomStatistics:
    """An atom is in use if it holds `threshold` times the mass that a uniform one would give it."""
    return _statistics(q_logits(value, advantages), per_sample("threshold", threshold, (), 0, 1))


@jax.jit
def _statistics(logits: Branches, threshold: jax.Array) -> AtomStatistics:
    actions = jnp.concatenate(logits, -2)
    mass = jnp.exp(actions - actions.max(-1, keepdims=True))
    total = mass.sum(-1, keepdims=True)
    used = (mass * mass.shape[-1] >= threshold.astype(mass.dtype) * total).astype(mass.dtype)
    entropy = entr(mass / total).sum(-1).mean(-1)
    return AtomStatistics(jnp.where(jnp.isnan(entropy), jnp.nan, used.mean((-2, -1))), entropy)
