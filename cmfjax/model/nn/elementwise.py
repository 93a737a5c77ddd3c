"""The small functions between a layer's matrix products."""

import jax
import jax.numpy as jnp

from cmfjax.model.nn.config import ModelConfig


def rms_norm(config: ModelConfig, weight: jax.Array | None, x: jax.Array) -> jax.Array:
    if weight is None:
        return x
    return unit_rms(config, x) * jnp.broadcast_to(weight + config.norm_offset, x.shape)


def unit_rms(config: ModelConfig, x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.norm_eps)


def softcap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)
