"""Scrambling 32-bit words on the device."""

import jax
import jax.numpy as jnp


def mixed(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, which is a bijection."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
