"""The forward pass of every supported family, as pure functions.

The unit of compilation is one layer. Called eagerly, a model of any depth compiles once per input
shape, and runs of different depth share that program. Under an outer `jit` the layers are inlined.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp

from cmfjax import taps
from cmfjax.model.config import ModelConfig
from cmfjax.model.ffn import gated_ffn, mixture
from cmfjax.model.linear import Linear
from cmfjax.model.rope import rotate
from cmfjax.model.weights import Attention, Layer, Moe, Weights
from cmfjax.taps import Tap

KeysValues: TypeAlias = tuple[jax.Array, jax.Array]
"""One layer's keys and values, each `[B, kv_heads, slots, head_dim]`."""
# Finite, so that a row with nothing to attend to gives no NaN.
_MASKED = -1e30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """How one flat run of `N` tokens forms separate sequences for attention."""

    members: jax.Array
    """`[rows, length]`: which token stands at each position of each sequence."""
    slots: jax.Array
    """`[N]`: one place of each token in `members`, flattened."""

    def spread(self, flat: jax.Array) -> jax.Array:
        return flat[0][self.members]

    def collect(self, by_row: jax.Array) -> jax.Array:
        return by_row.reshape(self.members.size, -1)[self.slots][None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scope:
    """Where each token stands and what it may attend to."""

    positions: jax.Array
    cos: jax.Array
    sin: jax.Array
    mask: jax.Array
    rows: Rows | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Output:
    hidden: jax.Array
    cache: tuple[KeysValues, ...]


def rms_norm(config: ModelConfig, weight: jax.Array | None, x: jax.Array) -> jax.Array:
    if weight is None:
        return x
    scale = jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.norm_eps)
    return x * scale * jnp.broadcast_to(weight + config.norm_offset, x.shape)


def _softcap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


@partial(jax.jit, static_argnames=("config", "window", "capacity"))
def _scope(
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


def _attend(
    config: ModelConfig,
    weights: Attention,
    x: jax.Array,
    scope: Scope,
    cache: KeysValues | None,
    tap: Tap,
) -> tuple[jax.Array, KeysValues]:
    batch, length, _ = x.shape
    parts = [project(x, config.precision) for project in (weights.q, weights.k, weights.v)]
    tap("qkv_matmul", jnp.concatenate(parts, -1))
    if weights.qkv_bias is not None:
        biased = tap("qkv_bias", jnp.concatenate(parts, -1) + weights.qkv_bias[None, None])
        queries, keys = parts[0].shape[-1], parts[1].shape[-1]
        parts = jnp.split(biased, [queries, queries + keys], -1)
    q, k, v = (part.reshape(batch, length, -1, config.head_dim) for part in parts)
    q = tap("q_post_rope", rotate(rms_norm(config, weights.q_norm, q), scope.cos, scope.sin))
    k = tap("k_post_rope", rotate(rms_norm(config, weights.k_norm, k), scope.cos, scope.sin))
    if scope.rows is not None:
        q, k, v = map(scope.rows.spread, (q, k, v))
        batch, length = scope.rows.members.shape
    if cache is None:
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    else:
        slots = (jnp.arange(batch)[:, None], slice(None), scope.positions)
        k, v = cache[0].at[slots].set(k), cache[1].at[slots].set(v)

    # The query heads that share a KV head become extra rows of one product.
    grouped = (batch, config.kv_heads, config.heads // config.kv_heads * length, -1)
    by_head = (batch, config.heads, length, -1)
    q = q.swapaxes(1, 2).reshape(grouped)
    scores = jnp.einsum("bgtd,bgsd->bgts", q, k, precision=config.precision).reshape(by_head)
    scores = _softcap(tap("attn_scores", scores * config.attention_scale), config.attention_softcap)
    shares = tap("attn_softmax", jax.nn.softmax(jnp.where(scope.mask[:, None], scores, _MASKED)))
    mixed = jnp.einsum("bgts,bgsd->bgtd", shares.reshape(grouped), v, precision=config.precision)
    mixed = mixed.reshape(by_head).swapaxes(1, 2).reshape(batch, length, -1)
    mixed = tap("attention", mixed if scope.rows is None else scope.rows.collect(mixed))
    return weights.out(mixed, config.precision), (k, v)


@partial(jax.jit, static_argnames="config")
def _layer(
    config: ModelConfig,
    layer: Layer,
    x: jax.Array,
    scope: Scope,
    cache: KeysValues | None,
    index: int,
) -> tuple[jax.Array, KeysValues]:
    tap = partial(taps.tap, layer=index)
    normed = tap("attn_norm", rms_norm(config, layer.attention_norm, x))
    attended, cache = _attend(config, layer.attention, normed, scope, cache, tap)
    attended = rms_norm(config, layer.attention_out_norm, tap("attn_out", attended))
    x = tap("post_attn_residual", x + attended)
    normed = tap("ffn_norm", rms_norm(config, layer.ffn_norm, x))
    if isinstance(layer.ffn, Moe):
        update = tap("moe_ffn_out", mixture(config, layer.ffn, normed, tap))
    else:
        update = tap("ffn_out", gated_ffn(config, layer.ffn, normed, tap))
    x = tap("post_ffn_residual", x + rms_norm(config, layer.ffn_out_norm, update))
    return x, cache


def run_layers(
    config: ModelConfig,
    weights: Weights,
    hidden: jax.Array,
    positions: jax.Array,
    mask: jax.Array | None = None,
    *,
    layers: range | None = None,
    cache: Sequence[KeysValues] | None = None,
    rows: Rows | None = None,
) -> Output:
    """Run some or all layers over `hidden` `[B, T, H]`.

    Args:
        positions: `[B, T]`, for RoPE and sliding windows. With a cache, also the slots written.
        mask: `[B, T, keys]`, true where a token may attend. By default, causal by position.
        cache: Each layer's earlier keys and values. Without it the `T` tokens are the keys.
        rows: In place of a mask and a cache, when `hidden` `[1, N, H]` holds many sequences.
    """
    chex.assert_shape(hidden, (*positions.shape, config.hidden))
    capacity = None if cache is None else cache[0][0].shape[2]
    if mask is not None:
        chex.assert_shape(mask, (*positions.shape, capacity or positions.shape[1]))
    scopes = {
        w: _scope(config, w, positions, mask, capacity, rows) for w in dict.fromkeys(config.windows)
    }
    caches = []
    for index in range(config.layers) if layers is None else layers:
        past = None if cache is None else cache[index]
        scope = scopes[config.windows[index]]
        hidden, present = _layer(config, weights.layers[index], hidden, scope, past, index)
        caches.append(present)
    return Output(hidden, tuple(caches))


@partial(jax.jit, static_argnames="config")
def _embed(config: ModelConfig, embedding: Linear, tokens: jax.Array) -> jax.Array:
    return taps.tap("embedding", embedding.rows(tokens) * config.embedding_scale, layer=0)


def embed(config: ModelConfig, weights: Weights, tokens: jax.Array) -> jax.Array:
    return _embed(config, weights.embedding, tokens)


@partial(jax.jit, static_argnames="config")
def _readout(config: ModelConfig, norm: jax.Array, head: Linear, hidden: jax.Array) -> jax.Array:
    logits = head(taps.tap("final_norm", rms_norm(config, norm, hidden)), config.precision)
    return taps.tap("lm_head", _softcap(logits * config.logit_scale, config.logit_softcap))


def readout(config: ModelConfig, weights: Weights, hidden: jax.Array) -> jax.Array:
    """Logits `[..., V]` from the last layer's output `[..., H]`. Pass only the positions needed."""
    head = weights.embedding if weights.head is None else weights.head
    return _readout(config, weights.final_norm, head, hidden)


def forward(
    config: ModelConfig,
    weights: Weights,
    tokens: jax.Array,
    positions: jax.Array | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Logits `[B, T, V]` for `tokens` `[B, T]`. Works under `jit`, `vmap` and `grad`.

    `positions` `[B, T]` count from 0 by default. `mask` `[B, T, T]` is true where a token may
    attend, and is causal by default.
    """
    chex.assert_rank(tokens, 2)
    if positions is None:
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    output = run_layers(config, weights, embed(config, weights, tokens), positions, mask)
    return readout(config, weights, output.hidden)
