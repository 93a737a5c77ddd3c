"""What quantile and Thompson selection need of one centered dueling branch.

As in `expected_q`, the kernels give each thread one sample and walk over the atoms.
"""

from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.kernels.dispatch import Impl, picks_kernel, takes
from cmfjax.kernels.dueling import MOST_ACTIONS, action_logits, expected_q, logits_at, unnormalised
from cmfjax.kernels.mosaic import LANES, LOWEST, over_samples, span, with_derivative_of

# Each pair of an action and a level holds a register through the last walk.
_MOST_QUANTILES = 3 * MOST_ACTIONS


@partial(jax.jit, static_argnames="impl")
def quantiles(
    value: jax.Array,
    advantage: jax.Array,
    atoms: jax.Array,
    levels: jax.Array,
    *,
    impl: Impl = "auto",
) -> jax.Array:
    """`[..., A, L]`: the first atom at which each action's CDF reaches each of `levels` `[L]`."""
    *batch, actions, count = advantage.shape
    chex.assert_shape(value, (*batch, count))
    chex.assert_rank(levels, 1)
    fits = actions <= MOST_ACTIONS and actions * len(levels) <= _MOST_QUANTILES
    operands = value, advantage, jnp.broadcast_to(atoms, value.shape), levels.astype(value.dtype)
    if not picks_kernel("quantiles", impl, fits and takes(*operands)):
        return _quantiles(*operands)

    def kernel(*operands: jax.Array) -> jax.Array:
        *streams, wanted = operands
        each, shape = jnp.broadcast_to(wanted, (*batch, len(wanted))), (actions, len(wanted))
        return over_samples(_find_quantiles, batch, [shape], *streams, each)[0]

    return with_derivative_of(_quantiles, kernel)(*operands)


def _quantiles(
    value: jax.Array, advantage: jax.Array, atoms: jax.Array, levels: jax.Array
) -> jax.Array:
    cdf = unnormalised(value, advantage).cumsum(-1)[..., None, :]
    total = cdf[..., -1:]
    index = (cdf >= lax.broadcast_to_rank(levels[:, None], cdf.ndim) * total).argmax(-1)
    found = jnp.take_along_axis(atoms[..., None, :], index, axis=-1)
    return jnp.where(jnp.isnan(total[..., 0]), jnp.nan, found)


def _find_quantiles(block: jax.Array, _: jax.Array, *refs: Any) -> None:
    value, advantage, atoms, levels, output = refs
    samples, actions = span(block * LANES, LANES), range(advantage.shape[0])
    zeros = jnp.zeros(LANES, jnp.float32)

    def walk(visit: Any, start: Any) -> list[Any]:
        def at(atom: jax.Array, held: list[Any]) -> list[Any]:
            logits = logits_at(atom, samples, value, advantage)
            return [visit(atom, action, logits[action], held[action]) for action in actions]

        return lax.fori_loop(0, value.shape[0], at, [start] * len(actions))

    peaks = walk(lambda _, __, logit, peak: jnp.maximum(peak, logit), zeros + LOWEST)
    # Summed as the CDF is, so that level 1 is reached exactly.
    totals = walk(lambda _, action, logit, total: total + jnp.exp(logit - peaks[action]), zeros)
    wanted = [levels[index, samples] for index in range(levels.shape[0])]

    def advance(atom: jax.Array, action: int, logit: jax.Array, held: Any) -> Any:
        (below, found), position = held, atoms[atom, samples]
        unreached = (below < level * totals[action] for level in wanted)
        found = [jnp.where(short, position, x) for short, x in zip(unreached, found, strict=True)]
        return below + jnp.exp(logit - peaks[action]), found

    for action, (_, found) in enumerate(walk(advance, (zeros, [atoms[0, samples]] * len(wanted)))):
        for index, position in enumerate(found):
            output[action, index, samples] = jnp.where(totals[action] > 0, position, jnp.nan)


@partial(jax.jit, static_argnames="impl")
def thompson_scores(
    value: jax.Array,
    advantage: jax.Array,
    atoms: jax.Array,
    noise: jax.Array,
    temperature: jax.Array,
    *,
    impl: Impl = "auto",
) -> jax.Array:
    """`[..., A]`: `(1 - t) E[Q] + t z`, where Gumbel `noise` `[..., A, Z]` draws the atom `z`."""
    *batch, actions, count = advantage.shape
    chex.assert_shape(value, (*batch, count))
    chex.assert_equal_shape([advantage, noise])
    atoms, temperature = jnp.broadcast_to(atoms, value.shape), jnp.broadcast_to(temperature, batch)
    operands = value, advantage, atoms, noise, temperature
    if not picks_kernel("thompson_scores", impl, actions <= MOST_ACTIONS and takes(*operands)):
        return _thompson_scores(*operands)

    def kernel(*operands: jax.Array) -> jax.Array:
        return over_samples(_draw_and_blend, batch, [(actions,)], *operands)[0]

    return with_derivative_of(_thompson_scores, kernel)(*operands)


def _thompson_scores(*operands: jax.Array) -> jax.Array:
    value, advantage, atoms, noise, temperature = operands
    drawn = jnp.take_along_axis(atoms, (noise + action_logits(value, advantage)).argmax(-1), -1)
    mean, t = expected_q(value, advantage, atoms, impl="xla"), temperature[..., None]
    return (1 - t) * mean + t * drawn


def _draw_and_blend(block: jax.Array, _: jax.Array, *refs: Any) -> None:
    value, advantage, atoms, noise, temperature, output = refs
    samples = span(block * LANES, LANES)

    def add_atom(atom: jax.Array, sums: list[Any]) -> list[Any]:
        position, updated = atoms[atom, samples], []
        for action, logit in enumerate(logits_at(atom, samples, value, advantage)):
            peak, total, moment, best, drawn = sums[action]
            higher, noisy = jnp.maximum(peak, logit), noise[action, atom, samples] + logit
            kept, mass = jnp.exp(peak - higher), jnp.exp(logit - higher)
            draw = jnp.maximum(best, noisy), jnp.where(noisy > best, position, drawn)
            updated.append((higher, total * kept + mass, moment * kept + mass * position, *draw))
        return updated

    zeros, t = jnp.zeros(LANES, jnp.float32), temperature[samples]
    start = [(zeros + LOWEST, zeros, zeros, zeros + LOWEST, zeros)] * advantage.shape[0]
    for action, sums in enumerate(lax.fori_loop(0, value.shape[0], add_atom, start)):
        _, total, moment, _, drawn = sums
        output[action, samples] = (1 - t) * (moment / total) + t * drawn
