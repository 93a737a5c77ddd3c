"""Matrices laid out for one token at a time on a CPU, where memory bandwidth is the limit.

XLA runs a matrix-vector product on one thread, but spreads an elementwise expression over all of
them. So the product is written as a sum of a few scaled slabs, and only the small remainder is
reduced. Weights that came from bfloat16 are held two to a word, which halves the bytes read and
changes no value.
"""

import threading
import weakref
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.model.linear import Dense
from cmfjax.model.packed import Int8
from cmfjax.model.weights import Weights

_SLABS = 8
_HIGH_HALF = 0xFFFF0000
# Smaller matrices stay in the cache, and are not worth the longer compilation.
_LEAST_ELEMENTS = 1 << 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Streamed:
    words: jax.Array
    """`W.T` as float32 or int8 `[in, out]`, or as uint32 `[in / 2, out]` with its halves paired."""
    row_scales: jax.Array | None = None
    column_scales: jax.Array | None = None

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        product = _multiply(self.words, _scaled(x.reshape(-1), self.column_scales))
        return _scaled(product, self.row_scales).reshape(*x.shape[:-1], -1)

    def rows(self, indices: jax.Array) -> jax.Array:
        columns = jnp.concatenate(_parts(self.words[:, indices]))
        scales = None if self.row_scales is None else self.row_scales[indices]
        return _scaled(jnp.moveaxis(_scaled(columns, scales), 0, -1), self.column_scales)


# By the identity of the source matrix, for as long as it lives. Lanes share these as they do those.
_laid_out: dict[int, Streamed] = {}
_laying_out = threading.Lock()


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
def _pair(dense: Dense) -> tuple[jax.Array, jax.Array]:
    """The paired words, and whether they hold every bit of the matrix."""
    bits = lax.bitcast_convert_type(dense.matrix, jnp.uint32)
    low, high = jnp.split(bits, 2, 1)
    return (low >> 16 | high).T, (bits << 16).max() == 0


def _lay_out(linear: Dense | Int8) -> Streamed:
    if isinstance(linear, Int8):
        return Streamed(linear.values.T, linear.row_scales, linear.column_scales)
    words, exact = _pair(linear)
    return Streamed(words if exact else linear.matrix.T)


def _streamed(node: Any) -> Any:
    if not isinstance(node, Dense | Int8):
        return node
    if id(node) not in _laid_out:
        matrix = node.values if isinstance(node, Int8) else node.weight
        # A bank of experts has a third axis, and is multiplied in blocks.
        if (
            matrix.ndim != 2
            or matrix.size < _LEAST_ELEMENTS
            or any(n % (2 * _SLABS) for n in matrix.shape)
        ):
            return node
        _laid_out[id(node)] = _lay_out(node)
        weakref.finalize(node, _laid_out.pop, id(node))
    return _laid_out[id(node)]


def for_one_token(weights: Weights) -> Weights:
    """The same weights, for decoding one sequence. Each matrix is laid out once, on first use."""
    with _laying_out:
        return jax.tree.map(_streamed, weights, is_leaf=lambda n: isinstance(n, Dense | Int8))
