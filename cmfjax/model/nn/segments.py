"""Several sequences in one row, of which none sees another."""

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax._numeric.shapes import expect_shape


def positions_and_mask(
    shape: tuple[int, ...],
    positions: jax.Array | None,
    mask: jax.Array | None,
    segment_ids: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """As `hidden_states` describes them. No mask means one sequence a row."""
    for name, given in (("positions", positions), ("segment_ids", segment_ids)):
        if given is not None:
            expect_shape(name, given, shape, meaning="one for each token")
    places = lax.broadcasted_iota(jnp.int32, shape, 1)
    if segment_ids is not None:
        starts = segment_ids != jnp.roll(segment_ids, 1, 1)
    elif positions is not None and mask is None:
        starts = positions <= jnp.roll(positions, 1, 1)
    else:
        return places if positions is None else positions, mask
    first = lax.cummax(jnp.where(starts, places, 0), 1)
    if mask is None:
        mask = places[:, :, None] >= places[:, None, :]
    same = first[:, :, None] == first[:, None, :]
    return places - first if positions is None else positions, same & mask
