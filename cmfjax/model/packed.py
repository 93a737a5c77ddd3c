"""Matrices that stay in 8 or 4 bits in memory, and are widened only while they are used."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cmfjax import cmf
from cmfjax.cmf import decode
from cmfjax.cmf.dtypes import GROUP
from cmfjax.model.linear import Dense


def _multiply(matrix: jax.Array, x: jax.Array, precision: str) -> jax.Array:
    if x.size > x.shape[-1]:
        return Dense(matrix, transposed=False)(x, precision)
    # Written as a reduction, XLA fuses the widening into it and never stores the matrix.
    return (matrix * x.reshape(1, -1)).sum(1).reshape(*x.shape[:-1], -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8:
    values: jax.Array
    row_scales: jax.Array
    column_scales: jax.Array | None

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        if self.column_scales is not None:
            x = x * jnp.broadcast_to(self.column_scales, x.shape)
        product = _multiply(self.values.astype(jnp.float32), x, precision)
        return product * jnp.broadcast_to(self.row_scales, product.shape)

    def rows(self, indices: jax.Array) -> jax.Array:
        rows = self.values[indices].astype(jnp.float32) * self.row_scales[indices][..., None]
        if self.column_scales is None:
            return rows
        return rows * jnp.broadcast_to(self.column_scales, rows.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int4:
    nibbles: jax.Array
    """`[out, groups, 16]`, with the even columns in the low halves."""
    scales: jax.Array

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        # Taking `x` apart is cheaper than interleaving the matrix.
        even, odd = (half.reshape(len(half), -1) for half in _halves(self.nibbles, self.scales))
        return _multiply(even, x[..., 0::2], precision) + _multiply(odd, x[..., 1::2], precision)

    def rows(self, indices: jax.Array) -> jax.Array:
        halves = _halves(self.nibbles[indices], self.scales[indices])
        return jnp.stack(halves, -1).reshape(*indices.shape, -1)


def _halves(nibbles: jax.Array, scales: jax.Array) -> list[jax.Array]:
    return [
        (half.astype(jnp.float32) - 8) * scales[..., None] for half in (nibbles & 15, nibbles >> 4)
    ]


def read_packed(file: cmf.CmfFile, name: str) -> Int8 | Int4 | None:
    """The matrix in its stored width; None for a dtype that has no packed form."""
    entry, data = file.tensors[name], decode.Cursor(file.raw(name))
    rows, columns = entry.shape
    if entry.dtype in decode.INT8:
        return Int8(*jax.tree.map(jnp.array, decode.int8_parts(entry.dtype, entry.shape, data)))
    if entry.dtype in decode.INT4 and columns % GROUP == 0:
        nibbles, scales = decode.int4_parts(entry.dtype, entry.shape, data)
        return Int4(
            jnp.array(nibbles.reshape(rows, -1, GROUP // 2)), jnp.array(scales.reshape(rows, -1))
        )
    return None
