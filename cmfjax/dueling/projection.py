"""The categorical projection of Bellemare et al. 2017, in time linear in the number of atoms."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from cmfjax import kernels
from cmfjax.dueling.checks import as_float, expect_shape
from cmfjax.dueling.support import check_support
from cmfjax.kernels.dispatch import picks_kernel, takes


def project(target_atoms: ArrayLike, probs: ArrayLike, atoms: ArrayLike) -> jax.Array:
    """Move the mass `probs` at `target_atoms`, both `[..., K]`, onto `atoms`, giving `[..., Z]`.

    Each target's mass is split between its two neighbouring atoms by distance, and a target beyond
    the support goes to the end atom. Targets may be in any order. `atoms` is `[Z]` or `[..., Z]`,
    increasing, and need not be evenly spaced.
    """
    target_atoms, probs = as_float(target_atoms), as_float(probs)
    expect_shape("target_atoms", target_atoms, (..., None), meaning="one position for each mass")
    expect_shape("probs", probs, target_atoms.shape, meaning="one mass for each of target_atoms")
    support = check_support("atoms", atoms, probs.shape[:-1], None)
    return project_together(target_atoms, probs[..., None], support)[..., 0]


@jax.jit
def project_together(targets: jax.Array, probs: jax.Array, atoms: jax.Array) -> jax.Array:
    """Project `D` distributions that share their positions: `[..., K, D]` to `[..., Z, D]`."""
    if picks_kernel("project", fits=takes(targets, probs, atoms)):
        each = [kernels.project(targets, one, atoms) for one in jnp.unstack(probs, axis=-1)]
        return jnp.stack(each, -1)
    *batch, sources, together = probs.shape
    rows, count = math.prod(batch), atoms.shape[-1]
    atoms = atoms.reshape(-1, count)
    targets = jnp.clip(targets.reshape(rows, sources), atoms[:, :1], atoms[:, -1:])
    lower = _lower_atom(lax.stop_gradient(targets), lax.stop_gradient(atoms))
    left, right = _at(atoms, lower), _at(atoms, lower + 1)
    probs = probs.reshape(rows, sources, together)
    # The two parts always add up to the mass, so an exact hit on an atom loses nothing.
    upper_part = probs * ((targets - left) / (right - left))[..., None]
    parts = jnp.concatenate([probs - upper_part, upper_part], axis=-1)
    sums = jnp.zeros((rows, count - 1, 2 * together), parts.dtype)
    sums = jax.vmap(lambda row, index, x: row.at[index].add(x))(sums, lower, parts)
    down = jnp.pad(sums[..., :together], ((0, 0), (0, 1), (0, 0)))
    up = jnp.pad(sums[..., together:], ((0, 0), (1, 0), (0, 0)))
    return (down + up).reshape(*batch, count, together)


def _at(atoms: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(atoms, index, axis=-1, mode="clip")


def _lower_atom(targets: jax.Array, atoms: jax.Array) -> jax.Array:
    """For each target, the index of the interval between atoms that holds it."""
    last = atoms.shape[-1] - 1

    def steps(x: jax.Array) -> jax.Array:
        return (x - atoms[:, :1]) * (last / (atoms[:, -1:] - atoms[:, :1]))

    def from_nearest() -> jax.Array:
        nearest = (steps(targets) + 0.5).astype(jnp.int32)
        return nearest - (targets < _at(atoms, nearest)).astype(jnp.int32)

    def bisect() -> jax.Array:
        def halve(done: jax.Array, index: jax.Array) -> jax.Array:
            probe = index + (1 << (last.bit_length() - 1 - done)).astype(jnp.int32)
            return jnp.where(_at(atoms, probe) <= targets, probe, index)

        return lax.fori_loop(0, last.bit_length(), halve, jnp.zeros(targets.shape, jnp.int32))

    # While every atom is within half a step of an even grid, both give the same answer.
    nearly_even = (
        jnp.abs(steps(atoms) - jnp.arange(last + 1, dtype=atoms.dtype)[None]) < 0.25
    ).all()
    return jnp.clip(lax.cond(nearly_even, from_nearest, bisect), 0, last - 1)
