"""Adapter slots, through which rows of several LoRA skills and of the backbone share a product."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax._numeric.pytrees import pytree
from cmfjax.model.linear.dense import Dense, Linear
from cmfjax.model.linear.low_rank import LowRank
from cmfjax.model.linear.packed import Int4, Int8
from cmfjax.model.linear.streamed import Streamed
from cmfjax.model.nn.weights import Layer

Adapter: TypeAlias = dict[str, tuple[Linear, Linear]]
"""One layer's factors, with the scale in B, by the place of their matrix in the layer."""


@pytree
class Slotted:
    """A matrix with an update for some rows. The other rows get the plain product itself."""

    inner: Linear
    updates: tuple[tuple[jax.Array, Linear, Linear], ...]

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        # Each slot has products of its own, and barriers keep XLA from fusing across them. So the
        # code for a row does not depend on which other slots there are, or whether any is.
        x = lax.optimization_barrier(x)
        result = plain = lax.optimization_barrier(self.inner(x, precision))
        for rows, a, b in self.updates:
            result = jnp.where(rows[..., None], plain + b(a(x, precision), precision), result)
        return lax.optimization_barrier(result)

    def rows(self, indices: jax.Array) -> jax.Array:
        return self.inner.rows(indices)


def split(layer: Layer) -> tuple[Layer, Adapter]:
    """A layer without its LoRA factors, and those."""
    adapter: Adapter = {}

    def bare(path: Any, node: Any) -> Any:
        if not isinstance(node, LowRank):
            return node
        adapter[jax.tree_util.keystr(path)] = node.a, _scaled(node.b, node.scale)
        return node.inner

    return jax.tree.map_with_path(bare, layer, is_leaf=_is_matrix), adapter


@jax.jit
def _scaled(factor: Dense, scale: jax.Array) -> Dense:
    """Once, since the compiler may round a product that feeds a sum in either of two ways."""
    return Dense(factor.weight * scale, factor.transposed)


def with_slots(layer: Layer, adapters: tuple[Adapter, ...], slots: jax.Array) -> Layer:
    """`layer` for tokens that each name the adapter that they run under."""

    def slotted(path: Any, node: Any) -> Any:
        name = jax.tree_util.keystr(path)
        updates = ((slots == n, *own[name]) for n, own in enumerate(adapters) if name in own)
        return Slotted(node, tuple(updates)) if _is_matrix(node) else node

    return jax.tree.map_with_path(slotted, layer, is_leaf=_is_matrix)


def _is_matrix(node: object) -> bool:
    return isinstance(node, Dense | Int8 | Int4 | Streamed | LowRank)
