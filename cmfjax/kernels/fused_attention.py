"""Attention in bfloat16 with float32 sums. Its GPU kernel is cuDNN's, called through JAX."""

from functools import partial

import chex
import jax
import jax.numpy as jnp

from cmfjax.kernels.dispatch import Impl, picks_kernel, stand_in


@partial(jax.jit, static_argnames=("scale", "impl"))
def bf16_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    *,
    scale: float | None = None,
    impl: Impl = "auto",
) -> jax.Array:
    """`q` is `[B, heads, T, D]`, `k` and `v` `[B, kv_heads, S, D]`, and `mask` `[B or 1, T, S]`."""
    (batch, _, length, width), keys = q.shape, k.shape[2]
    chex.assert_shape([k, v], (batch, None, keys, width))
    chex.assert_shape(mask, ({1, batch}, length, keys))
    # cuDNN's limits. They leave the single query of a decoding step to XLA.
    fits = width % 8 == 0 and width <= 128 and length % 2 == keys % 2 == 0
    kernel = picks_kernel("bf16_attention", impl, fits) and stand_in.value != "interpret"
    q, k, v = (x.swapaxes(1, 2).astype(jnp.bfloat16) for x in (q, k, v))
    mixed = jax.nn.dot_product_attention(
        q, k, v, mask=mask[:, None], scale=scale, implementation="cudnn" if kernel else "xla"
    )
    return mixed.swapaxes(1, 2).astype(jnp.float32)
