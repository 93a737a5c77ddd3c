"""The attention half of a layer, over whole rows of tokens or over a KV cache."""

from dataclasses import field
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.kernels.fused_attention import bf16_attention
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.elementwise import rms_norm, softcap
from cmfjax.model.nn.rope import rotate
from cmfjax.model.nn.weights import Attention
from cmfjax.model.settings import BF16
from cmfjax.trace.taps import Tap

KeysValues: TypeAlias = tuple[jax.Array, jax.Array]
"""One layer's keys and values, each `[B, kv_heads, slots, head_dim]`."""
Rotation: TypeAlias = tuple[jax.Array, jax.Array]
# Finite, so that a row with nothing to attend to gives no NaN.
_MASKED = -1e30


@pytree
class Scope:
    """Where each token stands and what it may attend to."""

    positions: jax.Array
    rotation: Rotation | None
    mask: jax.Array
    block: int | None = field(default=None, metadata=STATIC)
    """If no token sees a later one: how many queries to run at once, on the keys up to theirs."""


@partial(jax.jit, static_argnames=("config", "window", "capacity"))
def make_scope(
    config: ModelConfig,
    window: int | None,
    positions: jax.Array,
    mask: jax.Array | None,
    capacity: int | None,
) -> Scope:
    key_positions = positions if capacity is None else jnp.arange(capacity)[None]
    distance = positions[:, :, None] - key_positions[:, None, :]
    visible = distance >= 0 if mask is None else mask
    if window is not None:
        visible &= distance < window
    rope = config.rope if window is None else config.window_rope
    return Scope(positions, rope.tables(positions), visible)


def project(
    config: ModelConfig, weights: Attention, x: jax.Array, rotation: Rotation | None, tap: Tap
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Queries, keys and values, each `[B, T, its heads, head_dim]`."""
    parts = [matrix(x, config.precision) for matrix in (weights.q, weights.k, weights.v)]
    tap("qkv_matmul", jnp.concatenate(parts, -1))
    if weights.qkv_bias is not None:
        biased = tap("qkv_bias", jnp.concatenate(parts, -1) + weights.qkv_bias[None, None])
        queries, keys = parts[0].shape[-1], parts[1].shape[-1]
        parts = jnp.split(biased, [queries, queries + keys], -1)
    q, k, v = (part.reshape(*x.shape[:2], -1, config.head_dim) for part in parts)
    q, k = _norm_heads(config, weights.q_norm, q), _norm_heads(config, weights.k_norm, k)
    if rotation is not None:
        q, k = rotate(q, *rotation), rotate(k, *rotation)
    return tap("q_post_rope", q), tap("k_post_rope", k), v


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
    q, k, v = project(config, weights, x, scope.rotation, tap)
    if cache is None:
        cache = k.swapaxes(1, 2), v.swapaxes(1, 2)
    else:
        slots = (jnp.arange(batch)[:, None], slice(None), scope.positions)
        # Unless told that no slot repeats, a deterministic GPU program writes them one by one.
        cache = (
            cache[0].at[slots].set(k, unique_indices=True),
            cache[1].at[slots].set(v, unique_indices=True),
        )
    mix = partial(_mix_in_blocks, scope.block) if scope.block else _mix
    mixed = mix(config, q.swapaxes(1, 2), *cache, scope.mask, tap).swapaxes(1, 2)
    return tap("attention", mixed.reshape(batch, length, -1)), cache


def _norm_heads(config: ModelConfig, weight: jax.Array | None, x: jax.Array) -> jax.Array:
    """Each head alone or, as OLMo does, all of them together: the weight's size tells."""
    if weight is None or len(weight) == config.head_dim:
        return rms_norm(config, weight, x)
    return rms_norm(config, weight, x.reshape(*x.shape[:2], -1)).reshape(x.shape)


def _mix_in_blocks(
    size: int,
    config: ModelConfig,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    tap: Tap,
) -> jax.Array:
    """Causal attention that skips the keys after each block, which are nearly half of all."""
    spans = [(slice(at, at + size), slice(at + size)) for at in range(0, q.shape[2], size)]
    blocks = [
        _mix(config, q[:, :, own], k[:, :, seen], v[:, :, seen], mask[:, own, seen], tap)
        for own, seen in spans
    ]
    return jnp.concatenate(blocks, 2)


def _mix(
    config: ModelConfig, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, tap: Tap
) -> jax.Array:
    """Attention proper, on arrays `[B, heads, T, head_dim]`."""
    # On a CPU, rounding the keys and values costs more than their narrower products save.
    precision = "highest" if jax.default_backend() == "cpu" else config.precision
    if precision == BF16 and config.attention_softcap is None:
        return bf16_attention(q, k, v, mask, scale=config.attention_scale)
    batch, heads, length, _ = q.shape
    # The query heads that share a KV head become extra rows of one product.
    grouped = (batch, config.kv_heads, heads // config.kv_heads * length, -1)
    scores = jnp.einsum("bgtd,bgsd->bgts", q.reshape(grouped), k, precision=precision)
    scores = tap("attn_scores", scores.reshape(batch, heads, length, -1) * config.attention_scale)
    scores = jnp.where(mask[:, None], softcap(scores, config.attention_softcap), _MASKED)
    shares = tap("attn_softmax", jax.nn.softmax(scores))
    mixed = jnp.einsum("bgts,bgsd->bgtd", shares.reshape(grouped), v, precision=precision)
    return mixed.reshape(q.shape)
