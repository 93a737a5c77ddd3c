"""Cross-entropy and KL over the vocabulary. Their gradients keep only two numbers for each row."""

from functools import partial
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.kernels import vocabulary
from cmfjax.kernels.dispatch import Impl, picks_kernel, takes
from cmfjax.kernels.mosaic import floats, pad_lanes
from cmfjax.kernels.vocabulary import Tile, widened

Normaliser: TypeAlias = tuple[jax.Array, jax.Array]
"""Each row's peak, and its sum of exponentials relative to that."""


@partial(jax.jit, static_argnames="impl")
def cross_entropy(logits: jax.Array, labels: jax.Array, *, impl: Impl = "auto") -> jax.Array:
    """`-log softmax(logits)[label]` for `[..., V]` and `[...]`. NaN for a label outside `V`."""
    chex.assert_shape(labels, logits.shape[:-1])
    kernel = picks_kernel("cross_entropy", impl, takes(logits))
    reduce = _cross_entropy_kernel if kernel else _cross_entropy_reference
    return vocabulary.over_positions(reduce, logits, labels.astype(jnp.int32))


@partial(jax.jit, static_argnames="impl")
def kl_divergence(target: jax.Array, logits: jax.Array, *, impl: Impl = "auto") -> jax.Array:
    """KL(target ‖ logits) for two arrays of logits `[..., V]`. `target` gets no gradient."""
    chex.assert_equal_shape([target, logits])
    kernel = picks_kernel("kl_divergence", impl, takes(target, logits))
    reduce = _kl_kernel if kernel else _kl_reference
    return vocabulary.over_positions(reduce, lax.stop_gradient(target), logits)


def _surprise(logits: jax.Array, labels: jax.Array, normaliser: Normaliser) -> jax.Array:
    peak, total = normaliser
    chosen = logits.at[jnp.arange(len(labels)), labels].get(
        mode="fill", fill_value=jnp.nan, wrap_negative_indices=False
    )
    return (peak - widened(chosen)) + jnp.log(total)


def _weighted(mass: jax.Array, values: jax.Array) -> jax.Array:
    """A token that the target rules out adds nothing, though its log-ratio is infinite."""
    return jnp.where(mass > 0, mass * values, 0.0)


def _divergence(gap: jax.Array, target: Normaliser, own: Normaliser) -> jax.Array:
    """`gap` is the difference of the two peak-relative logits, weighted by the target's mass."""
    return gap / target[1] + jnp.log(own[1] / target[1])


# The references. Their derivatives are linear maps, so that they serve both modes.


def _normaliser(logits: jax.Array) -> Normaliser:
    peak = lax.stop_gradient(logits.max(-1))
    return peak, jnp.exp(logits - peak[..., None]).sum(-1)


def _softmax(logits: jax.Array, normaliser: Normaliser) -> jax.Array:
    peak, total = normaliser
    return jnp.exp(widened(logits) - peak[:, None]) * (1 / total)[:, None]


@jax.custom_jvp
def _cross_entropy_reference(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return _surprise(logits, labels, _normaliser(widened(logits)))


@_cross_entropy_reference.defjvp
def _cross_entropy_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    logits, labels = primals
    normaliser = _normaliser(widened(logits))
    shares = _softmax(logits, normaliser)
    labelled = lax.broadcasted_iota(jnp.int32, logits.shape, 1) == labels[:, None]
    slope = jnp.where(labelled, shares - 1, shares)
    return _surprise(logits, labels, normaliser), (slope * widened(tangents[0])).sum(-1)


def _kl_sums(target: jax.Array, logits: jax.Array) -> tuple[jax.Array, Normaliser, Normaliser]:
    target, logits = widened(target), widened(logits)
    theirs, own = _normaliser(target), _normaliser(logits)
    target, logits = target - theirs[0][..., None], logits - own[0][..., None]
    return _weighted(jnp.exp(target), target - logits).sum(-1), theirs, own


@jax.custom_jvp
def _kl_reference(target: jax.Array, logits: jax.Array) -> jax.Array:
    return _divergence(*vocabulary.cache_friendly(_kl_sums, target, logits))


@_kl_reference.defjvp
def _kl_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    target, logits = primals
    gap, theirs, own = vocabulary.cache_friendly(_kl_sums, target, logits)
    slope = _softmax(logits, own) - _softmax(target, theirs)
    return _divergence(gap, theirs, own), (slope * widened(tangents[1])).sum(-1)


# The kernels: one pass forward and one back.


def _tile_sums(body: Any, count: int, *logits: jax.Array) -> tuple[jax.Array, ...]:
    rows, size = logits[0].shape
    outputs = [floats(rows, vocabulary.tile_count(size))] * count
    return vocabulary.over_tiles(
        body, (rows, size), outputs, *(pad_lanes(x, "edge") for x in logits)
    )


def _tile_gradient(body: Any, logits: jax.Array, *others: jax.Array) -> jax.Array:
    padded = pad_lanes(logits, "edge")
    output = jax.ShapeDtypeStruct(padded.shape, padded.dtype)
    [gradient] = vocabulary.over_tiles(body, logits.shape, [output], padded, *others)
    return gradient[:, : logits.shape[1]]


def _tile_softmax(tile: Tile, logits: Any, peaks: Any, totals: Any) -> jax.Array:
    return jnp.exp(tile.read(logits) - peaks[tile.row]) * (1 / totals[tile.row])


def _normalise_tile(tile: Tile, logits: Any, *outputs: Any) -> None:
    peak, mass = tile.exponentials(tile.read(logits))
    tile.report(outputs, peak, mass.sum())


def _cross_entropy_gradient_tile(tile: Tile, logits: Any, *refs: Any) -> None:
    peaks, totals, labels, weights, output = refs
    shares = _tile_softmax(tile, logits, peaks, totals)
    slope = jnp.where(tile.tokens == labels[tile.row], shares - 1, shares)
    tile.write(output, slope * weights[tile.row])


def _cross_entropy_forward(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
    normaliser = vocabulary.merge(*_tile_sums(_normalise_tile, 2, logits))
    return _surprise(logits, labels, normaliser), (logits, *normaliser, labels)


def _cross_entropy_backward(kept: Any, weights: jax.Array) -> tuple[jax.Array, None]:
    return _tile_gradient(_cross_entropy_gradient_tile, *kept, weights), None


_cross_entropy_kernel = jax.custom_vjp(lambda *operands: _cross_entropy_forward(*operands)[0])
_cross_entropy_kernel.defvjp(_cross_entropy_forward, _cross_entropy_backward)


def _kl_tile(tile: Tile, target_ref: Any, logits_ref: Any, *outputs: Any) -> None:
    target, logits = tile.read(target_ref), tile.read(logits_ref)
    (their_peak, their_mass), (peak, mass) = tile.exponentials(target), tile.exponentials(logits)
    gap = _weighted(their_mass, (target - their_peak) - (logits - peak))
    tile.report(outputs, their_peak, their_mass.sum(), peak, mass.sum(), gap.sum())


def _kl_gradient_tile(tile: Tile, *refs: Any) -> None:
    own, theirs, (weights, output) = refs[:3], refs[3:6], refs[6:]
    slope = _tile_softmax(tile, *own) - _tile_softmax(tile, *theirs)
    tile.write(output, slope * weights[tile.row])


def _kl_forward(target: jax.Array, logits: jax.Array) -> tuple[jax.Array, Any]:
    their_peaks, their_totals, peaks, totals, gaps = _tile_sums(_kl_tile, 5, target, logits)
    theirs, own = vocabulary.merge(their_peaks, their_totals), vocabulary.merge(peaks, totals)
    # Each tile measured from its own two peaks, and is moved to the row's.
    their_drops, drops = their_peaks - theirs[0][:, None], peaks - own[0][:, None]
    gap = _weighted(jnp.exp(their_drops), gaps + their_totals * (their_drops - drops)).sum(-1)
    return _divergence(gap, theirs, own), (logits, own, target, theirs)


def _kl_backward(kept: Any, weights: jax.Array) -> tuple[None, jax.Array]:
    logits, own, target, theirs = kept
    others = (*own, pad_lanes(target, "edge"), *theirs, weights)
    return None, _tile_gradient(_kl_gradient_tile, logits, *others)


_kl_kernel = jax.custom_vjp(lambda *operands: _kl_forward(*operands)[0])
_kl_kernel.defvjp(_kl_forward, _kl_backward)
