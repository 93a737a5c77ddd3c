"""All that the canaries need from two arrays of logits, in one pass over the vocabulary."""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.kernels import vocabulary
from cmfjax.kernels.dispatch import Impl, picks_kernel, takes
from cmfjax.kernels.mosaic import floats, pad_lanes
from cmfjax.kernels.vocabulary import Tile

_NO_TOKEN = 2**31 - 1


class Comparison(NamedTuple):
    """One value for each position. Where a top token is -1, the floats mean nothing."""

    old_top: jax.Array
    """The top token, or -1 if any logit is NaN or infinite. The lowest token wins a tie."""
    new_top: jax.Array
    old_logsumexp: jax.Array
    new_logsumexp: jax.Array
    drift: jax.Array
    """The largest change in any log-probability."""


class _Side(NamedTuple):
    top: jax.Array
    peak: jax.Array
    total: jax.Array
    """The sum of exponentials, relative to the peak."""


@partial(jax.jit, static_argnames="impl")
def compare_logits(old: jax.Array, new: jax.Array, *, impl: Impl = "auto") -> Comparison:
    """Reduce two arrays `[..., V]` over the vocabulary, in float32. It passes no gradient."""
    chex.assert_equal_shape([old, new])
    kernel = picks_kernel("compare_logits", impl, takes(old, new))
    reduce = _kernel if kernel else partial(vocabulary.cache_friendly, _reference)
    return vocabulary.over_positions(reduce, *lax.stop_gradient((old, new)))


def _conclude(old: _Side, new: _Side, least: jax.Array, most: jax.Array) -> Comparison:
    # Each log-probability moves by its logit's change, less the normaliser's.
    old_log, new_log = jnp.log(old.total), jnp.log(new.total)
    shift = (new.peak - old.peak) + (new_log - old_log)
    drift = jnp.abs(jnp.maximum(most - shift, shift - least))
    return Comparison(old.top, new.top, old.peak + old_log, new.peak + new_log, drift)


def _top(logits: jax.Array, peak: jax.Array, tokens: jax.Array) -> jax.Array:
    # Plain reductions vectorise, where `argmax` does not.
    candidates = jnp.where(logits == peak, tokens, jnp.int32(_NO_TOKEN))
    return jnp.where(jnp.abs(logits) < jnp.inf, candidates, jnp.int32(-1)).min(-1)


def _reference(old: jax.Array, new: jax.Array) -> Comparison:
    def side(logits: jax.Array) -> _Side:
        peak = logits.max(-1, keepdims=True)
        tokens = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
        return _Side(_top(logits, peak, tokens), peak[..., 0], jnp.exp(logits - peak).sum(-1))

    old, new = old.astype(jnp.float32), new.astype(jnp.float32)
    return _conclude(side(old), side(new), (new - old).min(-1), (new - old).max(-1))


def _compare_tile(tile: Tile, old_ref: Any, new_ref: Any, *outputs: Any) -> None:
    def side(logits: jax.Array) -> _Side:
        peak, mass = tile.exponentials(logits)
        return _Side(_top(logits, peak, tile.tokens), peak, mass.sum())

    old, new = tile.read(old_ref), tile.read(new_ref)
    change = new - old
    tile.report(outputs, *side(old), *side(new), change.min(), change.max())


def _kernel(old: jax.Array, new: jax.Array) -> Comparison:
    def side(tops: jax.Array, peaks: jax.Array, totals: jax.Array) -> _Side:
        peak, total = vocabulary.merge(peaks, totals)
        counted = (peaks == peak[:, None]) | (tops < 0)
        return _Side(jnp.where(counted, tops, _NO_TOKEN).min(-1), peak, total)

    each = floats(len(old), vocabulary.tile_count(old.shape[1]))
    outputs = [jax.ShapeDtypeStruct(each.shape, jnp.int32), each, each] * 2 + [each, each]
    *sides, least, most = vocabulary.over_tiles(
        _compare_tile, old.shape, outputs, pad_lanes(old, "edge"), pad_lanes(new, "edge")
    )
    return _conclude(side(*sides[:3]), side(*sides[3:]), least.min(-1), most.max(-1))
