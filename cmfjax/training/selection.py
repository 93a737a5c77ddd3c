"""Choosing a step's rows on the device, from a key and a step number alone."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cmfjax._numeric.bits import mixed
from cmfjax._numeric.shapes import expect_shape
from cmfjax.errors import InputError

_ROUNDS = 64


def shuffled_rows(key: jax.Array, step: jax.Array, rows: int, batch: int) -> jax.Array:
    """Indices `[batch]` for `step`. Every row comes once per epoch, in a new order each epoch.

    The cost follows `batch`, and not `rows`.
    """
    expect_shape("step", step, (), meaning="one step; use vmap for several")
    if not 1 <= rows < 2**31 or batch < 0:
        raise InputError(f"cannot draw a batch of {batch} from {rows} rows")
    first = jnp.asarray(step * batch)
    epoch, offset = jnp.divmod(first + jnp.arange(batch, dtype=first.dtype), rows)
    return jax.vmap(_swap_or_not, (None, 0, 0, None))(key, epoch, offset, rows).astype(jnp.int32)


def _swap_or_not(key: jax.Array, epoch: jax.Array, place: jax.Array, rows: int) -> jax.Array:
    """One place of a shuffle, found without the others (Hoang, Morris and Rogaway 2012)."""
    size = jnp.uint32(rows)

    def turn(x: jax.Array, words: jax.Array) -> tuple[jax.Array, None]:
        partner = (words[0] % size + size - x) % size
        # Both of a pair toss the same coin, so each round is a permutation.
        return jnp.where(mixed(jnp.maximum(x, partner) ^ words[1]) >> 31 == 1, partner, x), None

    words = jax.random.bits(jax.random.fold_in(key, epoch), (_ROUNDS, 2), jnp.uint32)
    return jax.lax.scan(turn, place.astype(jnp.uint32), words)[0]


def mixed_rows(
    key: jax.Array, step: jax.Array, rows: Sequence[int], batch: Sequence[int]
) -> list[jax.Array]:
    """Indices into each of several sets, such as replay rows and anchors, for `step`.

    Set `i` has `rows[i]` rows and gives `batch[i]` of them. Each runs through epochs of its own.
    """
    keys = jax.random.split(key, len(rows))
    return [shuffled_rows(k, step, *sizes) for k, *sizes in zip(keys, rows, batch, strict=True)]
