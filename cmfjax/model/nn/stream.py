"""What passes between layers: each token's hidden state, and whatever later layers need besides.

In most models that is nothing. Gemma 4's layers also read the token, its embedding, and earlier
layers' keys and values. With those in the stream, every layer still maps one array to the next,
so it can be cached, recomputed or run on another device like any other.
"""

import jax
import jax.numpy as jnp

from cmfjax.model.linear.dense import Linear
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.kinds import LayerKind


def begin_stream(config: ModelConfig, embedding: Linear, tokens: jax.Array) -> jax.Array:
    parts = [embedding.rows(tokens) * config.embedding_scale]
    if config.token_width:
        parts += [parts[0], tokens[..., None].astype(jnp.float32)]
    if room := config.stream - sum(part.shape[-1] for part in parts):
        parts.append(jnp.zeros((*tokens.shape, room), jnp.float32))
    return jnp.concatenate(parts, -1)


def hidden_of(config: ModelConfig, stream: jax.Array) -> jax.Array:
    return stream if stream.shape[-1] == config.hidden else stream[..., : config.hidden]


def with_hidden(stream: jax.Array, hidden: jax.Array) -> jax.Array:
    return hidden if stream.shape == hidden.shape else _written(stream, 0, hidden)


def token_of(config: ModelConfig, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Its embedding and its id."""
    end = 2 * config.hidden
    return stream[..., config.hidden : end], stream[..., end].astype(jnp.int32)


def lend(kind: LayerKind, stream: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    assert kind.lends is not None
    return _written(stream, kind.lends, jnp.stack([k, v], 2).reshape(*k.shape[:2], -1))


def borrow(kind: LayerKind, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
    assert kind.borrows is not None
    both = stream[..., kind.borrows : kind.borrows + 2 * kind.keys_width]
    k, v = jnp.unstack(both.reshape(*both.shape[:2], 2, kind.kv_heads, kind.head_dim), axis=2)
    return k, v


def _written(stream: jax.Array, start: int, values: jax.Array) -> jax.Array:
    end = start + values.shape[-1]
    return jnp.concatenate([stream[..., :start], values, stream[..., end:]], -1)
