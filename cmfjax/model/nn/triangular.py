"""Solving a triangular system by matrix products alone.

On a CPU, JAX's own solvers hold one of XLA's threads while they wait for the others. A gradient
runs several at once, and once they hold every thread the program never ends.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_BLOCK = 32
_product = partial(jnp.matmul, precision="highest")


@jax.jit
def solve_unit_lower(matrix: jax.Array, right: jax.Array) -> jax.Array:
    """The `x` for which `x + tril(matrix, -1) @ x` is `right`, `[..., size, width]`."""
    lower = jnp.tril(matrix, -1)
    # The gradient is one more solution, so no step of the loop is kept. Read from its last row
    # to its first, the transposed system is lower triangular too.
    return lax.custom_linear_solve(
        lambda x: x + _product(lower, x),
        right,
        lambda _, b: _substituted(lower, b),
        lambda _, b: jnp.flip(_substituted(jnp.flip(lower.mT, (-2, -1)), jnp.flip(b, -2)), -2),
    )


def _substituted(lower: jax.Array, right: jax.Array) -> jax.Array:
    *lead, size, _ = right.shape
    spare, whole = -size % _BLOCK, [(0, 0)] * len(lead)
    lower = jnp.pad(lower, [*whole, (0, spare), (0, spare)])
    right = jnp.pad(right, [*whole, (0, spare), (0, 0)])
    count = (size + spare) // _BLOCK
    bands = jnp.moveaxis(lower.reshape(*lead, count, _BLOCK, -1), -3, 0)
    starts = jnp.arange(count) * _BLOCK
    block_at = partial(lax.dynamic_slice_in_dim, slice_size=_BLOCK)
    inverses = _inverses(jax.vmap(partial(block_at, axis=-1))(bands, starts))

    def substitute(x: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        band, inverse, start = block
        solved = jnp.where(lax.broadcasted_iota(start.dtype, x.shape, len(lead)) < start, x, 0)
        found = _product(inverse, block_at(x, start, axis=-2) - _product(band, solved))
        return lax.dynamic_update_slice_in_dim(x, found, start, -2), None

    return lax.scan(substitute, right, (bands, inverses, starts))[0][..., :size, :]


def _inverses(blocks: jax.Array) -> jax.Array:
    """Joins the inverses of ever larger squares on the diagonal.

    A series in the powers of a block would take fewer products, but loses every digit when the
    entries are near 1, as those of repeated tokens are.
    """
    rows, columns = np.indices((_BLOCK, _BLOCK))
    inverse = jnp.broadcast_to(jnp.eye(_BLOCK, dtype=blocks.dtype), blocks.shape)
    for side in 2 ** np.arange(_BLOCK.bit_length() - 1):
        corner = (rows // side) ^ (columns // side) == 1
        joining = jnp.where(jnp.broadcast_to(corner, blocks.shape), blocks, 0)
        inverse -= _product(_product(inverse, joining), inverse)
    return inverse
