"""Supports: the returns at which a distribution has its atoms."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cmfjax.dueling.checks import (
    Branches,
    Shape,
    as_float,
    expect_branches,
    expect_shape,
    known,
    with_rank,
)
from cmfjax.errors import InputError

Atoms: TypeAlias = ArrayLike | Sequence[ArrayLike]
"""`[Z]` for all, `[..., Z]` for each sample, or a tuple with one of those for each branch."""


def linear_atoms(low: ArrayLike, high: ArrayLike, count: int) -> jax.Array:
    """`count` evenly spaced atoms from `low` to `high`: `[...]` to `[..., count]`."""
    # Constant limits give constant atoms even under jit, so that they can still be checked.
    with jax.ensure_compile_time_eval():
        low, high = as_float(low), as_float(high)
        if low.ndim:
            expect_shape("high", high, (), low.shape, meaning="one number, or one for each low")
        _check_count("the support", count)
        low, high = jnp.broadcast_arrays(low, high)
        atoms = jnp.linspace(low, high, count, axis=-1)
        return check_support("the support", atoms, atoms.shape[:-1], count)


def check_support(name: str, atoms: Any, batch: Shape, count: int | None) -> jax.Array:
    """One support, with an axis (perhaps of size 1) for each axis of `batch`.

    Traced atoms cannot raise, so a bad support becomes NaN and spoils every result that uses it.
    """
    array = as_float(atoms)
    meaning = "the position of each atom, for all samples or for each"
    expect_shape(name, array, (count,), (*batch, count), meaning=meaning)
    _check_count(name, array.shape[-1])
    if (values := known(atoms)) is None:
        array = _nan_unless_increasing(array)
    else:
        _check_increasing(name, values.astype(array.dtype))
    return with_rank(array, len(batch) + 1)


def is_per_branch(atoms: Any) -> bool:
    return isinstance(atoms, tuple | list) and len(atoms) > 0 and np.ndim(atoms[0]) > 0


def branch_supports(atoms: Any, value: jax.Array, branches: int, name: str = "atoms") -> Branches:
    """The support of each branch."""
    batch, count = value.shape[:-1], value.shape[-1]
    if not is_per_branch(atoms):
        return (check_support(name, atoms, batch, count),) * branches
    expect_branches(name, atoms, branches)
    return tuple(check_support(f"{name}[{i}]", x, batch, count) for i, x in enumerate(atoms))


def _check_count(name: str, count: int) -> None:
    if count < 2:
        raise InputError(f"{name} has zero width: a support needs at least 2 atoms, not {count}")


def _check_increasing(name: str, atoms: np.ndarray) -> None:
    if not np.isfinite(atoms).all():
        raise InputError(f"{name} holds NaN or infinity; atoms must be finite")
    for *sample, index in np.argwhere(np.diff(atoms) <= 0)[:1].tolist():
        first, second = atoms[(*sample, slice(index, index + 2))]
        fault = "has a step of zero width" if first == second else "is not sorted"
        where = f" in sample {sample}" if sample else ""
        raise InputError(
            f"{name} {fault}{where}: atom {index} is {first:g} and atom {index + 1} is "
            f"{second:g}; atoms must be strictly increasing"
        )


def _nan_unless_increasing(atoms: jax.Array) -> jax.Array:
    steps = jnp.diff(atoms)
    return jnp.where(((steps > 0) & jnp.isfinite(steps)).all(-1, keepdims=True), atoms, jnp.nan)
