"""Choosing a step's rows on the device, from a key and a step number alone."""

import jax
import jax.numpy as jnp


def shuffled_rows(key: jax.Array, step: jax.Array, rows: int, batch: int) -> jax.Array:
    """Indices `[batch]` for `step`. Every row comes once per epoch, in a new order each epoch."""
    epoch, offset = jnp.divmod(step * batch + jnp.arange(batch), rows)
    # A batch can span several epochs when it is larger than the data.
    spanned = epoch[0] + jnp.arange(-(-batch // rows) + 1)
    orders = jax.vmap(lambda e: jax.random.permutation(jax.random.fold_in(key, e), rows))(spanned)
    return orders[epoch - epoch[0], offset]
