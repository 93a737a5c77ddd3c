"""Choosing a step's rows on the device, from a key and a step number alone."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cmfjax._numeric.integers import ceil_div
from cmfjax._numeric.shapes import expect_shape
from cmfjax.errors import InputError


def shuffled_rows(key: jax.Array, step: jax.Array, rows: int, batch: int) -> jax.Array:
    """Indices `[batch]` for `step`. Every row comes once per epoch, in a new order each epoch."""
    expect_shape("step", step, (), meaning="one step; use vmap for several")
    if rows < 1 or batch < 0:
        raise InputError(f"cannot draw a batch of {batch} from {rows} rows")
    first = jnp.asarray(step * batch)
    epoch, offset = jnp.divmod(first + jnp.arange(batch, dtype=first.dtype), rows)
    # A batch can span several epochs when it is larger than the data.
    spanned = epoch[0] + jnp.arange(ceil_div(batch, rows) + 1, dtype=first.dtype)
    orders = jax.vmap(lambda e: jax.random.permutation(jax.random.fold_in(key, e), rows))(spanned)
    return orders[epoch - epoch[0], offset]


def mixed_rows(
    key: jax.Array, step: jax.Array, rows: Sequence[int], batch: Sequence[int]
) -> list[jax.Array]:
    """Indices into each of several sets, such as replay rows and anchors, for `step`.

    Set `i` has `rows[i]` rows and gives `batch[i]` of them. Each runs through epochs of its own.
    """
    keys = jax.random.split(key, len(rows))
    return [shuffled_rows(k, step, *sizes) for k, *sizes in zip(keys, rows, batch, strict=True)]
