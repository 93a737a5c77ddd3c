"""The attention half of a layer, over whole rows of tokens or over a KV cache."""

from dataclasses import field
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.kernels.fused_attention import bf16_attention
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.elementwise import rms_norm, softcap, unit_rms
from cmfjax.model.nn.kinds import LayerKind
from cmfjax.model.nn.rope import rotate
from cmfjax.model.nn.stream import borrow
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
    ends: jax.Array | None = None
    """`[B]`: the index of the token after which a recurrent layer's memory is wanted."""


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


class Heads(NamedTuple):
    """Each is `[B, T, its heads, head_dim]`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    gate: jax.Array | None

    def gated(self, mixed: jax.Array) -> jax.Array:
        """The heads' mixes of values, side by side."""
        mixed = mixed if self.gate is None else mixed * jax.nn.sigmoid(self.gate)
        return mixed.reshape(*mixed.shape[:2], -1)


def project(
    config: ModelConfig,
    kind: LayerKind,
    weights: Attention,
    x: jax.Array,
    stream: jax.Array,
    rotation: Rotation | None,
    tap: Tap,
) -> Heads:
    """`x` is the normed hidden state of `stream`."""
    matrices = (weights.q, weights.k, weights.v)
    parts = [matrix(x, config.precision) for matrix in matrices if matrix is not None]
    tap("qkv_matmul", jnp.concatenate(parts, -1))
    if weights.qkv_bias is not None:
        biased = tap("qkv_bias", jnp.concatenate(parts, -1) + weights.qkv_bias[None, None])
        queries, keys = parts[0].shape[-1], parts[1].shape[-1]
        parts = jnp.split(biased, [queries, queries + keys], -1)
    q, *others = (part.reshape(*x.shape[:2], -1, kind.head_dim) for part in parts)
    q, gate = (q[:, :, ::2], q[:, :, 1::2]) if config.gates_attention else (q, None)

    def placed(norm: jax.Array | None, heads: jax.Array) -> jax.Array:
        heads = _norm_heads(config, norm, heads)
        return heads if rotation is None else rotate(heads, *rotation)

    if others:
        k, v = placed(weights.k_norm, others[0]), others[-1]
        v = unit_rms(config, v) if config.norms_values else v
    else:
        k, v = borrow(kind, stream)
    return Heads(tap("q_post_rope", placed(weights.q_norm, q)), tap("k_post_rope", k), v, gate)


def attend(
    config: ModelConfig, heads: Heads, scope: Scope, cache: KeysValues | None, tap: Tap
) -> tuple[jax.Array, KeysValues]:
    """Every head's mix of values `[B, T, heads * head_dim]`, before the output projection."""
    q, k, v, _ = heads
    if cache is None:
        cache = k.swapaxes(1, 2), v.swapaxes(1, 2)
    else:
        slots = (jnp.arange(q.shape[0])[:, None], slice(None), scope.positions)
        # Unless told that no slot repeats, a deterministic GPU program writes them one by one.
        cache = (
            cache[0].at[slots].set(k, unique_indices=True),
            cache[1].at[slots].set(v, unique_indices=True),
        )
    mix = partial(_mix_in_blocks, scope.block) if scope.block else _mix
    mixed = mix(config, q.swapaxes(1, 2), *cache, scope.mask, tap).swapaxes(1, 2)
    return tap("attention", heads.gated(mixed)), cache


def _norm_heads(config: ModelConfig, weight: jax.Array | None, x: jax.Array) -> jax.Array:
    """Each head alone or, as OLMo does, all of them together: the weight's size tells."""
    if weight is None or len(weight) == x.shape[-1]:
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
    grouped = (batch, k.shape[1], heads // k.shape[1] * length, -1)
    scores = jnp.einsum("bgtd,bgsd->bgts", q.reshape(grouped), k, precision=precision)
    scores = tap("attn_scores", scores.reshape(batch, heads, length, -1) * config.attention_scale)
    scores = jnp.where(mask[:, None], softcap(scores, config.attention_softcap), _MASKED)
    shares = tap("attn_softmax", jax.nn.softmax(scores))
    mixed = jnp.einsum("bgts,bgsd->bgtd", shares.reshape(grouped), v, precision=precision)
    return mixed.reshape(q.shape)
