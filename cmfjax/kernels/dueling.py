"""Expected Q of one centered dueling branch.

The kernel gives each thread one sample and walks over the atoms, so no thread waits for another
and the number of atoms is free.
"""

import math
from functools import partial, reduce
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.kernels.dispatch import Impl, picks_kernel, takes
from cmfjax.kernels.mosaic import LANES, LOWEST, floats, launch, pad_lanes, span

# Each action has registers and code of its own, and the time to lower that grows as its square.
MOST_ACTIONS = 18


def centered(advantage: jax.Array) -> jax.Array:
    return advantage - advantage.mean(-2, keepdims=True)


def action_logits(value: jax.Array, advantage: jax.Array) -> jax.Array:
    return value[..., None, :] + centered(advantage)


def unnormalised(value: jax.Array, advantage: jax.Array) -> jax.Array:
    logits = action_logits(value, advantage)
    return jnp.exp(logits - lax.stop_gradient(logits.max(-1, keepdims=True)))


@partial(jax.jit, static_argnames="impl")
def expected_q(
    value: jax.Array, advantage: jax.Array, atoms: jax.Array, *, impl: Impl = "auto"
) -> jax.Array:
    """`[..., A]`, from `[..., Z]`, `[..., A, Z]`, and atoms that broadcast to `[..., Z]`."""
    *batch, actions, count = advantage.shape
    chex.assert_shape(value, (*batch, count))
    dtype = jnp.promote_types(jnp.result_type(value, advantage, atoms), jnp.float32)
    value, advantage, atoms = (x.astype(dtype) for x in (value, advantage, atoms))
    if not picks_kernel("expected_q", impl, takes(advantage) and actions <= MOST_ACTIONS):
        mass = unnormalised(value, advantage)
        return (mass * jnp.broadcast_to(atoms, value.shape)[..., None, :]).sum(-1) / mass.sum(-1)

    samples = math.prod(batch)
    operands = (value, advantage, jnp.broadcast_to(atoms, value.shape))
    by_lane = (jnp.moveaxis(x.reshape(samples, *x.shape[len(batch) :]), 0, -1) for x in operands)
    return _kernel(*map(pad_lanes, by_lane))[:, :samples].T.reshape(*batch, actions)


def logits_at(atom: jax.Array, samples: Any, value: Any, advantage: Any) -> list[jax.Array]:
    each = [advantage[action, atom, samples] for action in range(advantage.shape[0])]
    mean, base = reduce(jnp.add, each) / len(each), value[atom, samples]
    return [base + (own - mean) for own in each]


def _expect_q(block: jax.Array, _: jax.Array, *refs: Any) -> None:
    value, advantage, atoms, means, peaks, totals = refs
    samples = span(block * LANES, LANES)

    def add_atom(atom: jax.Array, sums: list[Any]) -> list[Any]:
        position, updated = atoms[atom, samples], []
        for logit, (peak, total, moment) in zip(
            logits_at(atom, samples, value, advantage), sums, strict=True
        ):
            higher = jnp.maximum(peak, logit)
            kept, mass = jnp.exp(peak - higher), jnp.exp(logit - higher)
            updated.append((higher, total * kept + mass, moment * kept + mass * position))
        return updated

    zeros = jnp.zeros(LANES, jnp.float32)
    start = [(zeros + LOWEST, zeros, zeros)] * advantage.shape[0]
    sums = lax.fori_loop(0, value.shape[0], add_atom, start)
    for action, (peak, total, moment) in enumerate(sums):
        means[action, samples] = moment / total
        peaks[action, samples], totals[action, samples] = peak, total


def _expect_q_gradient(block: jax.Array, _: jax.Array, *refs: Any) -> None:
    value, advantage, atoms, means, peaks, weights, to_value, to_advantage, to_atoms = refs
    samples, actions = span(block * LANES, LANES), range(advantage.shape[0])
    mean, peak, weight = ([ref[a, samples] for a in actions] for ref in (means, peaks, weights))

    def write_atom(atom: jax.Array, _: None) -> None:
        logits, position = logits_at(atom, samples, value, advantage), atoms[atom, samples]
        shares = [weight[a] * jnp.exp(logits[a] - peak[a]) for a in actions]
        slopes = [shares[a] * (position - mean[a]) for a in actions]
        total = reduce(jnp.add, slopes)
        to_value[atom, samples], to_atoms[atom, samples] = total, reduce(jnp.add, shares)
        for action in actions:
            to_advantage[action, atom, samples] = slopes[action] - total / len(actions)

    lax.fori_loop(0, value.shape[0], write_atom, None)


def _forward(*operands: jax.Array) -> tuple[jax.Array, Any]:
    actions, _, samples = operands[1].shape
    outputs = [floats(actions, samples)] * 3
    means, peaks, totals = launch(_expect_q, (samples // LANES, 1), outputs, *operands)
    return means, (operands, means, peaks, totals)


def _backward(kept: Any, weights: jax.Array) -> tuple[jax.Array, ...]:
    operands, means, peaks, totals = kept
    grid, outputs = (means.shape[1] // LANES, 1), [floats(*x.shape) for x in operands]
    return tuple(
        launch(_expect_q_gradient, grid, outputs, *operands, means, peaks, weights / totals)
    )


_kernel = jax.custom_vjp(lambda *operands: _forward(*operands)[0])
_kernel.defvjp(_forward, _backward)
