"""The one seam for linear layers. The forward never looks inside a weight matrix."""

from dataclasses import field
from functools import cached_property
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.model.linear.narrow import narrow_product
from cmfjax.model.linear.streamed import Streamed, lay_out
from cmfjax.model.settings import BF16

_FEW_ROWS = 64


class Linear(Protocol):
    """A pytree that stands for a matrix `W` of shape `[out, in]`, however it is stored."""

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        """`x @ W.T` in float32, for `x` of shape `[..., in]`."""

    def rows(self, indices: jax.Array) -> jax.Array:
        """`W[indices]` in float32: an embedding lookup."""


@pytree
class Dense:
    """Float32 or bfloat16, held as `[in, out]` if `transposed`, and else as files hold it."""

    weight: jax.Array
    transposed: bool = field(default=True, metadata=STATIC)

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        flat, axis = x.reshape(-1, x.shape[-1]), int(not self.transposed)
        rows = flat.shape[0]
        few = not jax.export.is_symbolic_dim(rows) and 1 < rows <= _FEW_ROWS
        if few and not self.transposed and precision != BF16 and jax.default_backend() == "cpu":
            # XLA repacks a product's right side, so the small array goes there. The barriers keep
            # it from swapping the two back. In bfloat16 it would widen the weights at every call.
            columns = lax.optimization_barrier(flat.T)
            product = lax.optimization_barrier(_product(self.weight, columns, 0, precision)).T
        else:
            product = _product(flat, self.weight, axis, precision)
        return product.reshape(*x.shape[:-1], -1)

    def rows(self, indices: jax.Array) -> jax.Array:
        rows = self.matrix[indices]
        return rows.astype(jnp.float32) if rows.dtype == jnp.bfloat16 else rows

    @property
    def matrix(self) -> jax.Array:
        """`W` as `[out, in]`, the orientation of files."""
        return self.weight.mT if self.transposed else self.weight

    @cached_property
    def streamed(self) -> Streamed | None:
        return lay_out(self.matrix)


def _product(left: jax.Array, right: jax.Array, axis: int, precision: str) -> jax.Array:
    """Summed over the columns of `left`, and over `axis` of `right`."""
    if precision == BF16:
        return narrow_product(left, right, axis)
    left, right = (x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for x in (left, right))
    return lax.dot_general(left, right, (((1,), (axis,)), ((), ())), precision)


@pytree
class Masked:
    """A linear layer whose inputs are switched off where `keep` is false."""

    inner: Linear
    keep: jax.Array

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        return self.inner(self._kept(x), precision)

    def rows(self, indices: jax.Array) -> jax.Array:
        return self._kept(self.inner.rows(indices))

    def _kept(self, x: jax.Array) -> jax.Array:
        return jnp.where(jnp.broadcast_to(self.keep, x.shape), x, 0)
