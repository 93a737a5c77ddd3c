"""The attention half of a layer: over padded rows, over a KV cache, or over one flat run."""

from dataclasses import field
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax import kernels
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.elementwise import rms_norm, softcap
from cmfjax.model.nn.rope import rotate
from cmfjax.model.nn.weights import Attention
from cmfjax.model.settings import BF16
from cmfjax.pytrees import STATIC, pytree
from cmfjax.taps import Tap

KeysValues: TypeAlias = tuple[jax.Array, jax.Array]
"""One layer's keys and values, each `[B, kv_heads, slots, head_dim]`."""
# Finite, so that a row with nothing to attend to gives no NaN.
_MASKED = -1e30


@pytree
class Rows:
    """How one flat run of `N` tokens forms separate sequences.

    Attention sees them in tiles of one size. A tile holds sequences that pad to the same length.
    """

    members: jax.Array
    """`[rows, longest]`: the token at each position of each sequence, then its last one again."""
    tiles: jax.Array
    """`[rows, longest]`: the tokens that each tile reads."""
    results: jax.Array
    """Like `tiles`: the token that gets each result, or `N` for none."""
    spans: jax.Array
    """`[len(lengths), 2]`: the first tile of each padded length, and the one after its last."""
    lengths: tuple[int, ...] = field(metadata=STATIC)

    @property
    def parts(self) -> int:
        """On a mesh, one run for each device stands end to end. `members` counts tokens across all
        of them; the other arrays are stacked as they were, and count within their own part.
        """
        return len(self.spans) // len(self.lengths)


@pytree
class Scope:
    """Where each token stands and what it may attend to."""

    positions: jax.Array
    cos: jax.Array
    sin: jax.Array
    mask: jax.Array
    rows: Rows | None


@partial(jax.jit, static_argnames=("config", "window", "capacity"))
def make_scope(
    config: ModelConfig,
    window: int | None,
    positions: jax.Array,
    mask: jax.Array | None,
    capacity: int | None,
    rows: Rows | None,
) -> Scope:
    query_positions = positions if rows is None else jnp.arange(rows.members.shape[1])[None]
    key_positions = query_positions if capacity is None else jnp.arange(capacity)[None]
    distance = query_positions[:, :, None] - key_positions[:, None, :]
    visible = distance >= 0 if mask is None else mask
    if window is not None:
        visible &= distance < window
    cos, sin = (config.rope if window is None else config.window_rope).tables(positions)
    return Scope(positions, cos, sin, visible, rows)


def attend(
    config: ModelConfig,
    weights: Attention,
    x: jax.Array,
    scope: Scope,
    cache: KeysValues | None,
    tap: Tap,
) -> tuple[jax.Array, KeysValues]:
    """Every head's mix of values `[B, T, heads * head_dim]`, before the output projection."""
    batch, length, _ = x.shape
    parts = [project(x, config.precision) for project in (weights.q, weights.k, weights.v)]
    tap("qkv_matmul", jnp.concatenate(parts, -1))
    if weights.qkv_bias is not None:
        biased = tap("qkv_bias", jnp.concatenate(parts, -1) + weights.qkv_bias[None, None])
        queries, keys = parts[0].shape[-1], parts[1].shape[-1]
        parts = jnp.split(biased, [queries, queries + keys], -1)
    q, k, v = (part.reshape(batch, length, -1, config.head_dim) for part in parts)
    q = tap("q_post_rope", rotate(_norm_heads(config, weights.q_norm, q), scope.cos, scope.sin))
    k = tap("k_post_rope", rotate(_norm_heads(config, weights.k_norm, k), scope.cos, scope.sin))
    if cache is None:
        cache = k.swapaxes(1, 2), v.swapaxes(1, 2)
    else:
        slots = (jnp.arange(batch)[:, None], slice(None), scope.positions)
        # Unless told that no slot repeats, a deterministic GPU program writes them one by one.
        cache = (
            cache[0].at[slots].set(k, unique_indices=True),
            cache[1].at[slots].set(v, unique_indices=True),
        )
    if scope.rows is None:
        mixed = _mix(config, q.swapaxes(1, 2), *cache, scope.mask, tap).swapaxes(1, 2)
    elif len(scope.rows.lengths) == 1 and jax.default_backend() != "cpu":
        mixed = _mix_all_tiles(config, q[0], k[0], v[0], scope.mask, scope.rows, tap)
    else:
        mixed = _mix_tiles(config, q[0], k[0], v[0], scope.mask, scope.rows, tap)
    return tap("attention", mixed.reshape(batch, length, -1)), cache


def _norm_heads(config: ModelConfig, weight: jax.Array | None, x: jax.Array) -> jax.Array:
    """Each head alone or, as OLMo does, all of them together: the weight's size tells."""
    if weight is None or len(weight) == config.head_dim:
        return rms_norm(config, weight, x)
    return rms_norm(config, weight, x.reshape(*x.shape[:2], -1)).reshape(x.shape)


def _mix(
    config: ModelConfig, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, tap: Tap
) -> jax.Array:
    """Attention proper, on arrays `[B, heads, T, head_dim]`."""
    # On a CPU, rounding the keys and values costs more than their narrower products save.
    precision = "highest" if jax.default_backend() == "cpu" else config.precision
    if precision == BF16 and config.attention_softcap is None:
        return kernels.bf16_attention(q, k, v, mask, scale=config.attention_scale)
    batch, heads, length, _ = q.shape
    # The query heads that share a KV head become extra rows of one product.
    grouped = (batch, config.kv_heads, heads // config.kv_heads * length, -1)
    scores = jnp.einsum("bgtd,bgsd->bgts", q.reshape(grouped), k, precision=precision)
    scores = tap("attn_scores", scores.reshape(batch, heads, length, -1) * config.attention_scale)
    scores = jnp.where(mask[:, None], softcap(scores, config.attention_softcap), _MASKED)
    shares = tap("attn_softmax", jax.nn.softmax(scores))
    mixed = jnp.einsum("bgts,bgsd->bgtd", shares.reshape(grouped), v, precision=precision)
    return mixed.reshape(q.shape)


def _mix_all_tiles(
    config: ModelConfig,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    rows: Rows,
    tap: Tap,
) -> jax.Array:
    """`_mix_tiles` with no loop, whose every turn would make a GPU wait for its host."""
    queries, keys, values = (x[rows.tiles].swapaxes(1, 2) for x in (q, k, v))
    found = _mix(config, queries, keys, values, mask, tap)
    # Each unwanted result gets a place of its own beyond the end, so that no index repeats.
    beyond = len(q) + jnp.arange(rows.results.size).reshape(rows.results.shape)
    places = jnp.where(rows.results < len(q), rows.results, beyond)
    return jnp.zeros_like(q).at[places].set(found.swapaxes(1, 2), mode="drop", unique_indices=True)


def _mix_tiles(
    config: ModelConfig,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    rows: Rows,
    tap: Tap,
) -> jax.Array:
    """Attention over a flat run `[N, heads, head_dim]`. Only the tiles in use cost anything."""

    def by_head(tokens: jax.Array, heads: int) -> jax.Array:
        return tokens[:, None] * heads + jnp.arange(heads)[None, :, None]

    def mix_tile(length: int, tile: jax.Array, mixed: jax.Array) -> jax.Array:
        read, written = (x[tile].reshape(-1, length) for x in (rows.tiles, rows.results))
        # Gathering head by head needs no transposition afterwards.
        queries, keys, values = (
            x.reshape(-1, config.head_dim)[by_head(read, x.shape[1])] for x in (q, k, v)
        )
        found = _mix(config, queries, keys, values, mask[:, :length, :length], tap)
        return mixed.at[by_head(written, config.heads)].set(found, mode="drop")

    mixed = jnp.zeros_like(q).reshape(-1, config.head_dim)
    for length, (first, end) in zip(rows.lengths, rows.spans, strict=True):
        mixed = lax.fori_loop(first, end, partial(mix_tile, length), mixed)
    return mixed
