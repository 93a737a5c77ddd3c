"""Running a model on views: each node attends to itself and to its ancestors."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.training.strict.views import Columns

Forward = Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]
"""From parameters, tokens `[B, T]`, positions `[B, T]` and a mask `[B, T, T]` to logits."""


def ancestors(parents: jax.Array) -> jax.Array:
    """`[W, W]`, true where the second node is the first or one of its ancestors."""
    chex.assert_rank(parents, 1)

    # A parent always comes before its children, so its row is already complete.
    def inherit(node: jax.Array, seen: jax.Array) -> jax.Array:
        return seen.at[node].set(seen[node] | seen[parents[node]] & (parents[node] >= 0))

    return lax.fori_loop(0, len(parents), inherit, jnp.eye(len(parents), dtype=bool))


def view_logits(forward: Forward, params: Any, columns: Columns[jax.Array]) -> jax.Array:
    """Logits `[rows, W, V]` in slot order, which is the order of the labels."""

    def by_slot(row: Columns[jax.Array]) -> tuple[jax.Array, jax.Array]:
        nodes = jnp.argsort(row.source_slots)
        return jnp.maximum(row.logical_positions[nodes], 0), ancestors(row.parents)[nodes][:, nodes]

    return forward(params, columns.token_ids, *jax.vmap(by_slot)(columns))
