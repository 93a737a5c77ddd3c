"""Checking arguments. Shapes are always known; values are known only where they are not traced."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cmfjax._numeric.shapes import expect_shape as expect_shape
from cmfjax.errors import InputError

Branches: TypeAlias = tuple[jax.Array, ...]
Shape: TypeAlias = tuple[int, ...]


def known(x: Any) -> np.ndarray | None:
    """The values of `x`, or None if they are being traced."""
    try:
        return np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return None


def as_float(x: Any) -> jax.Array:
    """At least float32: half precision is too coarse for a softmax over many atoms."""
    x = jnp.asarray(x)
    with jax.numpy_dtype_promotion("standard"):
        return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    return x.reshape((1,) * (rank - x.ndim) + x.shape)


def expect_branches(name: str, branches: Any, count: int | None = None) -> None:
    # A bare array would be iterated along its batch axis without complaint.
    if not isinstance(branches, tuple | list):
        raise InputError(f"{name} must be a tuple with one array for each branch, even for one")
    if not branches:
        raise InputError(f"{name} holds no branch; give at least one")
    if count is not None and len(branches) != count:
        raise InputError(f"{name} has {len(branches)} entries, but there are {count} branches")


def check_sizes(sizes: Sequence[int]) -> None:
    if not len(sizes):
        raise InputError("there is no branch; give at least one")
    for index, size in enumerate(sizes):
        if size < 1:
            raise InputError(f"branch {index} is empty; every branch needs at least one action")


def check_streams(value: ArrayLike, advantages: Sequence[ArrayLike]) -> tuple[jax.Array, Branches]:
    value = as_float(value)
    expect_shape("value", value, (..., None), meaning="one logit for each atom")
    expect_branches("advantages", advantages)
    branches = tuple(map(as_float, advantages))
    wanted = (*value.shape[:-1], None, value.shape[-1])
    for index, branch in enumerate(branches):
        meaning = "the batch of value, the branch's actions, the atoms of value"
        expect_shape(f"advantages[{index}]", branch, wanted, meaning=meaning)
    check_sizes([branch.shape[-2] for branch in branches])
    return value, branches


def check_scores(q: Sequence[ArrayLike]) -> Branches:
    expect_branches("q", q)
    branches = tuple(map(as_float, q))
    expect_shape("q[0]", branches[0], (..., None), meaning="one score for each action")
    for index, branch in enumerate(branches):
        wanted = (*branches[0].shape[:-1], None)
        expect_shape(f"q[{index}]", branch, wanted, meaning="all branches share one batch")
    check_sizes([branch.shape[-1] for branch in branches])
    return branches


def check_indices(name: str, indices: ArrayLike, limits: int | Sequence[int]) -> jax.Array:
    """Whole numbers in `[0, limits)`, where `limits` is one number or runs along the last axis."""
    array = jnp.asarray(indices)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise InputError(f"{name} must be integers, not {array.dtype}")
    if (values := known(indices)) is not None:
        bounds = np.broadcast_to(limits, values.shape)
        if (outside := (values < 0) | (values >= bounds)).any():
            raise InputError(
                f"{name} holds {values[outside][0]}, outside 0 to {bounds[outside][0] - 1}"
            )
    return array.astype(jnp.int32)


def check_actions(actions: ArrayLike, batch: Sequence[Any], sizes: Sequence[int]) -> jax.Array:
    wanted = (*batch, len(sizes))
    expect_shape("actions", jnp.asarray(actions), wanted, meaning="one action for each branch")
    return check_indices("actions", actions, sizes)


def per_sample(
    name: str, x: ArrayLike, batch: Shape, low: float = -math.inf, high: float = math.inf
) -> jax.Array:
    """One number, or one for each sample, spread over the batch."""
    array = jnp.asarray(x)
    # A Python number stays weakly typed, so that it follows the dtype of what it meets.
    array = array * 1.0 if array.weak_type else as_float(array)
    expect_shape(name, array, (), batch, meaning="one number, or one for each sample")
    if (values := known(x)) is not None:
        values = values.astype(np.float64)
        if (outside := ~((low <= values) & (values <= high))).any():
            raise InputError(f"{name} must lie in [{low}, {high}], not {values[outside][0]:g}")
    return jnp.broadcast_to(array, batch)
