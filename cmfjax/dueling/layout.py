"""Converters for the flat layouts that foxhunt's CUDA kernels use."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cmfjax.dueling.checks import (
    Branches,
    as_float,
    check_actions,
    check_indices,
    check_sizes,
    expect_branches,
    expect_shape,
    known,
    with_rank,
)
from cmfjax.dueling.support import linear_atoms
from cmfjax.errors import InputError


def split_branch_major(buffer: ArrayLike, branches: Sequence[int], atom_count: int) -> Branches:
    """A flat buffer that holds each branch's whole `[B, A_d, Z]` in turn, to those arrays."""
    check_sizes(branches)
    buffer = jnp.asarray(buffer)
    expect_shape("buffer", buffer, (None,), meaning="a branch-major buffer is flat")
    if atom_count < 1 or buffer.size % (sum(branches) * atom_count):
        raise InputError(
            f"a buffer of {buffer.size} numbers is not a whole number of samples with "
            f"{sum(branches)} actions and {atom_count} atoms"
        )
    batch = buffer.size // (sum(branches) * atom_count)
    ends = list(itertools.accumulate(batch * size * atom_count for size in branches))
    parts = zip(jnp.split(buffer, ends[:-1]), branches, strict=True)
    return tuple(part.reshape(batch, size, atom_count) for part, size in parts)


def join_branch_major(advantages: Sequence[ArrayLike]) -> jax.Array:
    """The inverse of `split_branch_major`."""
    expect_branches("advantages", advantages)
    arrays = [jnp.asarray(branch) for branch in advantages]
    expect_shape("advantages[0]", arrays[0], (None,) * 3, meaning="batch, actions, atoms")
    batch, _, count = arrays[0].shape
    for index, array in enumerate(arrays):
        meaning = "all branches share their batch and atoms"
        expect_shape(f"advantages[{index}]", array, (batch, None, count), meaning=meaning)
    check_sizes([array.shape[1] for array in arrays])
    return jnp.concatenate([array.ravel() for array in arrays])


def encode_actions(actions: ArrayLike, branches: Sequence[int]) -> jax.Array:
    """`[..., D]` to one mixed-radix number `[...]`, in which the first branch counts most."""
    places = _place_values(branches)
    actions = check_actions(actions, (...,), branches)
    valid = (actions >= 0) & (actions < with_rank(jnp.asarray(branches, jnp.int32), actions.ndim))
    number = (actions * with_rank(places, actions.ndim)).sum(-1, dtype=jnp.int32)
    return jnp.where(valid.all(-1), number, -1)


def decode_actions(number: ArrayLike, branches: Sequence[int]) -> jax.Array:
    """The inverse of `encode_actions`. Both give -1 for a traced input that is out of range."""
    places, total = _place_values(branches), math.prod(branches)
    number = check_indices("the action number", number, total)[..., None]
    sizes = with_rank(jnp.asarray(branches, jnp.int32), number.ndim)
    digits = number // with_rank(places, number.ndim) % sizes
    return jnp.where((number >= 0) & (number < total), digits, -1)


def atoms_from_ranges(ranges: ArrayLike, atom_count: int) -> Branches:
    """`[..., D, 3]` of lowest atom, highest atom and step, to one `[..., Z]` for each branch."""
    values = known(ranges)
    ranges = as_float(ranges)
    expect_shape("ranges", ranges, (..., None, 3), meaning="low, high and step for each branch")
    source = ranges if values is None else values
    atoms = tuple(
        linear_atoms(source[..., index, 0], source[..., index, 1], atom_count)
        for index in range(ranges.shape[-2])
    )
    if values is not None:
        low, high, step = np.moveaxis(values.astype(np.float64), -1, 0)
        if not np.allclose(step * (atom_count - 1), high - low, rtol=1e-3, atol=0):
            raise InputError(f"the steps in ranges do not give {atom_count} atoms from low to high")
    return atoms


def _place_values(branches: Sequence[int]) -> jax.Array:
    check_sizes(branches)
    if math.prod(branches) > np.iinfo(np.int32).max:
        raise InputError(f"branches of {list(branches)} actions have too many choices for an int32")
    return jnp.asarray([math.prod(branches[i + 1 :]) for i in range(len(branches))], jnp.int32)
