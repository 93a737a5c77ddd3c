"""From the two streams to each action's return distribution and its statistics.

Dueling: Wang et al. 2016. Per atom: Hessel et al. 2018. Branches: Tavakoli et al. 2018.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cmfjax import kernels
from cmfjax.dueling.checks import (
    Branches,
    as_float,
    check_sizes,
    check_streams,
    expect_branches,
    expect_shape,
    per_sample,
)
from cmfjax.dueling.support import Atoms, branch_supports
from cmfjax.kernels.dueling import action_logits, centered, unnormalised
from cmfjax.kernels.selection import quantiles


class Streams(NamedTuple):
    """A head's raw output. Unpack it into any function here: `expected_q(*streams, atoms)`."""

    value: jax.Array
    advantages: Branches


def center(advantages: Sequence[ArrayLike]) -> Branches:
    """Each branch minus its mean over that branch's actions, for each sample and atom."""
    expect_branches("advantages", advantages)
    branches = tuple(map(as_float, advantages))
    for index, branch in enumerate(branches):
        expect_shape(f"advantages[{index}]", branch, (..., None, None), meaning="actions by atoms")
        wanted = (*branches[0].shape[:-2], None, branches[0].shape[-1])
        meaning = "all branches share their batch and atoms"
        expect_shape(f"advantages[{index}]", branch, wanted, meaning=meaning)
    check_sizes([branch.shape[-2] for branch in branches])
    return tuple(map(centered, branches))


def q_logits(value: ArrayLike, advantages: Sequence[ArrayLike]) -> Branches:
    """`V + (A - mean A)`: one `[..., A_d, Z]` for each branch."""
    value, branches = check_streams(value, advantages)
    return tuple(action_logits(value, branch) for branch in branches)


def expected_q(value: ArrayLike, advantages: Sequence[ArrayLike], atoms: Atoms) -> Branches:
    """The mean return of each action: one `[..., A_d]` for each branch."""
    return _each_branch(kernels.expected_q, value, advantages, atoms)


def q_variance(value: ArrayLike, advantages: Sequence[ArrayLike], atoms: Atoms) -> Branches:
    """The variance of each action's return: one `[..., A_d]` for each branch."""
    return _each_branch(_variance, value, advantages, atoms)


def q_quantiles(
    value: ArrayLike, advantages: Sequence[ArrayLike], atoms: Atoms, levels: Sequence[float]
) -> Branches:
    """The first atom at which the CDF reaches each level: one `[..., A_d, L]` for each branch.

    A quantile is a step function of the logits, so its gradient reaches only the atoms.
    """
    wanted = as_float(levels)
    expect_shape("levels", wanted, (None,), meaning="a list of probabilities")
    per_sample("levels", levels, wanted.shape, 0, 1)  # type: ignore[arg-type]
    return _each_branch(lambda *branch: quantiles(*branch, wanted), value, advantages, atoms)


def chosen_logits(value: jax.Array, advantage: jax.Array, action: jax.Array) -> jax.Array:
    """One action's logits, `[..., Z]`, without forming the others. NaN for no such action."""
    size = advantage.shape[-2]
    weights = jax.nn.one_hot(action, size, dtype=advantage.dtype) - 1 / size
    weights = jnp.where(((action >= 0) & (action < size))[..., None], weights, jnp.nan)
    return value + (weights[..., None] * advantage).sum(-2)


def _each_branch(
    statistic: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    value: ArrayLike,
    advantages: Sequence[ArrayLike],
    atoms: Atoms,
) -> Branches:
    value, branches = check_streams(value, advantages)
    supports = branch_supports(atoms, value, len(branches))
    return tuple(statistic(value, *pair) for pair in zip(branches, supports, strict=True))


@jax.jit
def _variance(value: jax.Array, advantage: jax.Array, atoms: jax.Array) -> jax.Array:
    # About the mean: E[z^2] - E[z]^2 cancels to noise on a support far from zero.
    deviation = atoms[..., None, :] - kernels.expected_q(value, advantage, atoms)[..., None]
    mass = unnormalised(value, advantage)
    return (mass * deviation**2).sum(-1) / mass.sum(-1)
