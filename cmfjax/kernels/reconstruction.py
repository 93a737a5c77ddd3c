"""The router's squared distances from each class's affine subspace."""

from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax import devices
from cmfjax.kernels.dispatch import Impl, picks_kernel, takes
from cmfjax.kernels.mosaic import floats, launch, pad_lanes, with_derivative_of

# The offset from the mean stays in registers.
_WIDEST = 8192


@partial(jax.jit, static_argnames="impl")
def reconstruction_errors(
    points: jax.Array, means: jax.Array, bases: jax.Array, *, impl: Impl = "auto"
) -> jax.Array:
    """`|x - mean|² - |basis (x - mean)|²`, at least 0, for each point and class: `[B, C]`.

    `points` is `[B, H]`, `means` `[C, H]` and `bases` `[C, rank, H]`.
    """
    chex.assert_shape([points, means], (None, bases.shape[2]))
    chex.assert_shape(bases, (len(means), None, None))
    fits = takes(points, means, bases) and points.shape[1] <= _WIDEST
    kernel = picks_kernel("reconstruction_errors", impl, fits)
    measure = with_derivative_of(_reference, _kernel) if kernel else _reference
    points = points.astype(jnp.promote_types(points.dtype, jnp.float32))
    return devices.current().map_rows(
        lambda classes, rows: measure(rows, *classes), (means, bases), points
    )


def _reference(points: jax.Array, means: jax.Array, bases: jax.Array) -> jax.Array:
    def of_one(point: jax.Array) -> jax.Array:
        offsets = point[None] - means
        inside = jnp.einsum("crh,ch->cr", bases, offsets, precision="highest")
        return jnp.maximum(jnp.square(offsets).sum(1) - jnp.square(inside).sum(1), 0)

    return jax.vmap(of_one)(points)


def _reconstruct(point: jax.Array, group: jax.Array, *refs: Any) -> None:
    points, means, bases, errors = refs
    offset = points[point] - means[group].astype(jnp.float32)

    def add_direction(direction: jax.Array, inside: jax.Array) -> jax.Array:
        along = (bases[group, direction].astype(jnp.float32) * offset).sum()
        return inside + along * along

    inside = lax.fori_loop(0, bases.shape[1], add_direction, jnp.float32(0))
    errors[point, group] = (offset * offset).sum() - inside


def _kernel(points: jax.Array, means: jax.Array, bases: jax.Array) -> jax.Array:
    grid = (len(points), len(means))
    [errors] = launch(_reconstruct, grid, [floats(*grid)], *map(pad_lanes, (points, means, bases)))
    return jnp.maximum(errors, 0)
