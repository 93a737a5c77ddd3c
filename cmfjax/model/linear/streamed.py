"""Matrices laid out for one token at a time on a CPU, where memory bandwidth is the limit.

XLA runs a matrix-vector product on one thread, but spreads an elementwise expression over all of
them. So the product is written as a sum of a few scaled slabs, and only the small remainder is
reduced. Weights that came from bfloat16 are held two to a word, which halves the bytes read and
changes no value.
"""

from functools import reduce
from operator import add
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax._numeric.pytrees import pytree
from cmfjax.model.settings import BF16

Tree = TypeVar("Tree")
_SLABS = 8
_HIGH_HALF = 0xFFFF0000
# Smaller matrices stay in the cache, and are not worth the longer compilation.
_LEAST_ELEMENTS = 1 << 16


@pytree
class Streamed:
    words: jax.Array
    """`W.T` as float32 or int8 `[in, out]`, or as uint32 `[in / 2, out]` with its halves paired."""
    row_scales: jax.Array | None = None
    column_scales: jax.Array | None = None

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        flat = _scaled(x.reshape(-1), self.column_scales)
        if precision == BF16:
            # A product of two bfloat16 values is exact in float32, so this is that arithmetic.
            flat = lax.reduce_precision(flat, exponent_bits=8, mantissa_bits=7)
        product = _multiply(self.words, flat)
        return _scaled(product, self.row_scales).reshape(*x.shape[:-1], -1)

    def rows(self, indices: jax.Array) -> jax.Array:
        columns = jnp.concatenate(_parts(self.words[:, indices]))
        scales = None if self.row_scales is None else self.row_scales[indices]
        return _scaled(jnp.moveaxis(_scaled(columns, scales), 0, -1), self.column_scales)


def _scaled(x: jax.Array, scales: jax.Array | None) -> jax.Array:
    return x if scales is None else x * jnp.broadcast_to(scales, x.shape)


def _parts(words: jax.Array) -> list[jax.Array]:
    if words.dtype != jnp.uint32:
        return [words.astype(jnp.float32)]
    halves = words << 16, words & jnp.uint32(_HIGH_HALF)
    return [lax.bitcast_convert_type(half, jnp.float32) for half in halves]


@jax.jit
def _multiply(words: jax.Array, x: jax.Array) -> jax.Array:
    height, x = len(words) // _SLABS, x.reshape(-1, len(words), 1)

    def scaled_slab(start: int) -> jax.Array:
        rows = slice(start, start + height)
        return reduce(add, (part * x[half, rows] for half, part in enumerate(_parts(words[rows]))))

    return jnp.ones((1, height)) @ reduce(add, map(scaled_slab, range(0, len(words), height)))


@jax.jit
def _pair(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The paired words, and whether they hold every bit of the matrix."""
    bits = lax.bitcast_convert_type(matrix.astype(jnp.float32), jnp.uint32)
    low, high = jnp.split(bits, 2, 1)
    return (low >> 16 | high).T, (bits << 16).max() == 0


def lay_out(matrix: jax.Array, *scales: jax.Array | None) -> Streamed | None:
    """None for a matrix that would gain nothing, such as a bank of experts with its third axis."""
    sliceable = not any(size % (2 * _SLABS) for size in matrix.shape)
    if matrix.ndim != 2 or matrix.size < _LEAST_ELEMENTS or not sliceable:
        return None
    if scales:
        return Streamed(matrix.T, *scales)
    words, exact = _pair(matrix)
    return Streamed(words if exact else matrix.T)


def for_one_token(weights: Tree) -> Tree:
    """The same weights, for decoding one sequence.

    A matrix keeps its `streamed` form, so lanes that share the matrix share that form too.
    """
    return jax.tree.map(
        lambda node: getattr(node, "streamed", None) or node,
        weights,
        is_leaf=lambda node: hasattr(type(node), "streamed"),
    )
