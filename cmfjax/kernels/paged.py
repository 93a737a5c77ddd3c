"""Attention over keys and values that lie in pages.

Queries come in groups, and each group walks a list of blocks with a running softmax. A block is a
few pages of one sequence. It changes only that sequence's queries, which meet their blocks in the
order of their positions, so a query's bits depend on nothing else in its group or its batch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.kernels.dispatch import Impl, picks_kernel, stand_in

# Finite, so that a query with nothing to attend to gives no NaN.
_MASKED = -1e30
# The sides that tensor cores take, and the most queries whose sums stay in registers.
_LEAST_SIDE, _MOST_QUERIES = 16, 64
_Sums = tuple[jax.Array, jax.Array, jax.Array]


class Walk(NamedTuple):
    """For `G` groups of `Q` queries, each with room for `W` blocks. All are int32."""

    positions: jax.Array
    owners: jax.Array
    """`[G, Q]`, like `positions`: which sequence each query belongs to."""
    counts: jax.Array
    """`[G]`: how many blocks each group walks."""
    pages: jax.Array
    """`[G, W, pages of a block]`."""
    block_starts: jax.Array
    block_owners: jax.Array
    """`[G, W]`, like `block_starts`. An unused block belongs to no query's sequence."""


@partial(jax.jit, static_argnames=("scale", "softcap", "window", "impl"))
def paged_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    walk: Walk,
    *,
    scale: float,
    softcap: float | None = None,
    window: int | None = None,
    impl: Impl = "auto",
) -> jax.Array:
    """Each query's mix of values, in float32 and in the shape of `q`, `[G, Q, heads, D]`.

    `keys` are `[pages, kv_heads, D, page]` and `values` `[pages, kv_heads, page, D]`, in float32 or
    as bfloat16's bits in uint16. Every value must be finite, even in a slot that nobody sees.
    """
    (groups, length, heads, width), (pages, kv_heads, _, page) = q.shape, keys.shape
    chex.assert_shape([keys, values.mT], (pages, kv_heads, width, page))
    chex.assert_shape([walk.positions, walk.owners], (groups, length))
    # The query heads that share a KV head become extra rows of one product.
    sharing = heads // kv_heads
    q = q.reshape(groups, length, kv_heads, sharing, width).swapaxes(1, 2)
    positions, owners = (jnp.repeat(x, sharing, 1) for x in (walk.positions, walk.owners))
    fits = width >= _LEAST_SIDE and width.bit_count() == 1
    run = _kernel if picks_kernel("paged_attention", impl, fits) else _reference
    mixed = run(
        partial(_add_block, scale, softcap, window),
        q.reshape(groups, kv_heads, -1, width),
        keys,
        values,
        walk._replace(positions=positions, owners=owners),
    )
    return mixed.reshape(q.shape).swapaxes(1, 2).reshape(groups, length, heads, width)


def _no_sums(shape: tuple[int, ...]) -> _Sums:
    zeros = jnp.zeros((*shape[:-1], 1), jnp.float32)
    return zeros + _MASKED, zeros, jnp.zeros(shape, jnp.float32)


def _add_block(
    scale: float,
    softcap: float | None,
    window: int | None,
    sums: _Sums,
    scores: jax.Array,
    distance: jax.Array,
    owned: jax.Array,
    mix: Callable[[jax.Array], jax.Array],
) -> _Sums:
    """The peak, total and weighted values after one more block. Other sequences' stay untouched."""
    peak, total, mixed = sums
    scores *= scale
    scores = scores if softcap is None else softcap * jnp.tanh(scores / softcap)
    visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
    new_peak = jnp.maximum(peak, jnp.where(visible, scores, _MASKED).max(-1, keepdims=True))
    shares, fade = jnp.where(visible, jnp.exp(scores - new_peak), 0), jnp.exp(peak - new_peak)
    return (
        jnp.where(owned, new_peak, peak),
        jnp.where(owned, total * fade + shares.sum(-1, keepdims=True), total),
        jnp.where(owned, mixed * fade + mix(shares), mixed),
    )


def _finish(sums: _Sums) -> jax.Array:
    return sums[2] / jnp.where(sums[1] == 0, 1, sums[1])


def _product(left: jax.Array, stored: jax.Array) -> jax.Array:
    if stored.dtype == jnp.uint16 and jax.default_backend() != "cpu":
        narrow = lax.bitcast_convert_type(stored, jnp.bfloat16)
        return jnp.matmul(left.astype(narrow.dtype), narrow, preferred_element_type=jnp.float32)
    if stored.dtype == jnp.uint16:  # on a CPU, rounding `left` costs more than it saves
        stored = lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    return jnp.matmul(left, stored, precision="highest")


def _reference(
    add_block: Callable[..., _Sums], q: jax.Array, keys: jax.Array, values: jax.Array, walk: Walk
) -> jax.Array:
    groups, kv_heads, _, width = q.shape
    positions, owners = walk.positions[:, None, :, None], walk.owners[:, None, :, None]

    def visit(index: jax.Array, sums: _Sums) -> _Sums:
        pages = walk.pages[:, index]
        start, owner = (x[:, index, None, None, None] for x in walk[-2:])
        k = keys[pages].transpose(0, 2, 3, 1, 4).reshape(groups, kv_heads, width, -1)
        v = values[pages].swapaxes(1, 2).reshape(groups, kv_heads, -1, width)
        distance = positions - start - jnp.arange(k.shape[-1], dtype=jnp.int32)[None, None, None]
        return add_block(sums, _product(q, k), distance, owners == owner, lambda p: _product(p, v))

    return _finish(lax.fori_loop(0, walk.counts.max(), visit, _no_sums(q.shape)))


def _attend_tile(add_block: Callable[..., _Sums], tile: int, *refs: Any) -> None:
    """A tile of one group's queries, for one KV head. It stops after that group's own blocks."""
    from jax.experimental import pallas

    queries, keys, values, *tables, output = refs
    walk, (width, page) = Walk(*tables), keys.shape[2:]
    group, head, part = (pallas.program_id(axis) for axis in range(3))
    rows = jax.ds(part * tile, tile)
    q = queries[group, head, rows, :]
    positions, owners = (x[group, rows][:, None] for x in (walk.positions, walk.owners))
    offsets, features = lax.iota(jnp.int32, walk.pages.shape[2] * page), lax.iota(jnp.int32, width)
    slots = lax.rem(offsets, jnp.int32(page))

    def visit(index: jax.Array, sums: _Sums) -> _Sums:
        pages = walk.pages[group, index, lax.div(offsets, jnp.int32(page))]
        k = keys[pages[None, :], head, features[:, None], slots[None, :]]
        v = values[pages[:, None], head, slots[:, None], features[None, :]]
        distance = positions - walk.block_starts[group, index] - offsets[None, :]
        owned = owners == walk.block_owners[group, index]
        return add_block(sums, _product(q, k), distance, owned, lambda p: _product(p, v))

    sums = lax.fori_loop(0, walk.counts[group], visit, _no_sums(q.shape))
    output[group, head, rows, :] = _finish(sums)


def _kernel(
    add_block: Callable[..., _Sums], q: jax.Array, keys: jax.Array, values: jax.Array, walk: Walk
) -> jax.Array:
    """On Pallas's Triton back end, whose matrix products can take gathered operands."""
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    groups, kv_heads, count, _ = q.shape
    tile = min(max(pallas.next_power_of_2(count), _LEAST_SIDE), _MOST_QUERIES)
    spare = (0, -count % tile)
    q = jnp.pad(q, ((0, 0), (0, 0), spare, (0, 0)))
    positions, owners = (jnp.pad(x, ((0, 0), spare)) for x in (walk.positions, walk.owners))
    mixed = pallas.pallas_call(
        partial(_attend_tile, add_block, tile),
        jax.ShapeDtypeStruct(q.shape, jnp.float32),
        grid=(groups, kv_heads, math.ceil(count / tile)),
        compiler_params=triton.CompilerParams(),
        interpret=stand_in.value == "interpret",
        name="paged_attention",
    )(q, keys, values, *walk._replace(positions=positions, owners=owners))
    return mixed[:, :, :count]
