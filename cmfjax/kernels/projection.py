"""The categorical projection with a fixed order of summation: each atom gathers its own mass.

That compares every target with every atom. A scatter-add does less work, in no fixed order.
"""

from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.kernels.dispatch import Impl, picks_kernel, takes
from cmfjax.kernels.mosaic import LANES, over_samples, span, with_derivative_of


@partial(jax.jit, static_argnames="impl")
def project(
    targets: jax.Array, probs: jax.Array, atoms: jax.Array, *, impl: Impl = "auto"
) -> jax.Array:
    """Move `probs` at `targets`, both `[..., K]`, onto increasing atoms `[Z]` or `[..., Z]`."""
    chex.assert_equal_shape([targets, probs])
    dtype = jnp.promote_types(jnp.result_type(targets, probs, atoms), jnp.float32)
    targets, probs, atoms = (x.astype(dtype) for x in (targets, probs, atoms))
    batch, count = probs.shape[:-1], atoms.shape[-1]
    atoms = jnp.broadcast_to(atoms, (*batch, count))
    targets = jnp.clip(targets, atoms[..., :1], atoms[..., -1:])
    # No target lies beyond an end atom, so any gap will do there.
    gaps = jnp.pad(jnp.diff(atoms), [(0, 0)] * len(batch) + [(1, 1)], "edge")
    operands = targets, probs, atoms, gaps[..., :-1], gaps[..., 1:]
    if not picks_kernel("project", impl, takes(probs)):
        return _reference(*operands)

    def kernel(*operands: jax.Array) -> jax.Array:
        return over_samples(_gather_mass, batch, [(count,)], *operands, width=count)[0]

    return with_derivative_of(_reference, kernel)(*operands)


def _share(target: jax.Array, atom: jax.Array, below: jax.Array, above: jax.Array) -> jax.Array:
    """1 on the atom, falling to 0 at its neighbours. NaN stays NaN."""
    offset = target - atom
    share = 1 - jnp.abs(offset) / jnp.where(offset < 0, below, above)
    return jnp.where(share < 0, 0.0, share)


def _reference(targets: jax.Array, probs: jax.Array, *support: jax.Array) -> jax.Array:
    shares = _share(targets[..., None, :], *(x[..., None] for x in support))
    return (probs[..., None, :] * shares).sum(-1)


def _gather_mass(block: jax.Array, atom: jax.Array, *refs: Any) -> None:
    targets, probs, *support, output = refs
    samples = span(block * LANES, LANES)
    place = [ref[atom, samples] for ref in support]

    def add_target(index: jax.Array, mass: jax.Array) -> jax.Array:
        return mass + probs[index, samples] * _share(targets[index, samples], *place)

    zeros = jnp.zeros(LANES, jnp.float32)
    output[atom, samples] = lax.fori_loop(0, targets.shape[0], add_target, zeros)
