"""Holding one copy of a matrix that two files turn out to have in common."""

from collections.abc import Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")


def keep_once(pool: dict[Hashable, Tree], key: Hashable, loaded: Tree) -> Tree:
    """The pool's earlier matrix if `loaded` has exactly its bits, and else `loaded`.

    Both are compared as they lie on the device, so no file's hash is trusted.
    """
    earlier = pool.setdefault(key, loaded)
    if earlier is loaded or _form(earlier) != _form(loaded):
        return loaded
    return earlier if _same_bits(jax.tree.leaves(earlier), jax.tree.leaves(loaded)) else loaded


def _form(matrix: object) -> object:
    leaves, structure = jax.tree.flatten(matrix)
    return structure, [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves]


@jax.jit
def _same_bits(first: list[jax.Array], second: list[jax.Array]) -> jax.Array:
    def bits(x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))

    return jnp.stack([(bits(a) == bits(b)).all() for a, b in zip(first, second, strict=True)]).all()
