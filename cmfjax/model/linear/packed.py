"""Matrices that stay in 8 or 4 bits in memory, and are widened only while they are used."""

from functools import cached_property

import jax
import jax.numpy as jnp

from cmfjax import cmf
from cmfjax._numeric.pytrees import pytree
from cmfjax.cmf import decode
from cmfjax.cmf.dtypes import GROUP
from cmfjax.kernels.quantised import int4_halves, int4_product, int8_product
from cmfjax.model.linear.streamed import Streamed, lay_out


@pytree
class Int8:
    values: jax.Array
    row_scales: jax.Array
    column_scales: jax.Array | None

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        if self.column_scales is not None:
            x = x * jnp.broadcast_to(self.column_scales, x.shape)
        return int8_product(self.values, self.row_scales, x, precision=precision)

    def rows(self, indices: jax.Array) -> jax.Array:
        rows = self.values[indices].astype(jnp.float32) * self.row_scales[indices][..., None]
        if self.column_scales is None:
            return rows
        return rows * jnp.broadcast_to(self.column_scales, rows.shape)

    @cached_property
    def streamed(self) -> Streamed | None:
        return lay_out(self.values, self.row_scales, self.column_scales)


@pytree
class Int4:
    nibbles: jax.Array
    """`[out, groups, 16]`, with the even columns in the low halves."""
    scales: jax.Array

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        return int4_product(self.nibbles, self.scales, x, precision=precision)

    def rows(self, indices: jax.Array) -> jax.Array:
        halves = int4_halves(self.nibbles[indices], self.scales[indices])
        return jnp.stack(halves, -1).reshape(*indices.shape, -1)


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
