"""Unsigned 64-bit words with x64 off: uint32 arrays whose last axis is (low, high)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def to_words(values: Any) -> np.ndarray:
    """Python integers, nested in any way, as words `[..., 2]`."""
    return np.array(values, "<u8")[..., None].view("<u4")


def from_words(words: Any) -> Any:
    """The inverse of `to_words`. Reads from the device."""
    return np.ascontiguousarray(words, "<u4").view("<u8")[..., 0].tolist()


def widen(small: jax.Array | int) -> jax.Array:
    low = jnp.asarray(small).astype(jnp.uint32)
    return jnp.stack([low, jnp.zeros_like(low)], -1)


def to_float(words: jax.Array) -> jax.Array:
    return words[..., 1].astype(jnp.float32) * 2.0**32 + words[..., 0].astype(jnp.float32)


def is_zero(words: jax.Array) -> jax.Array:
    return (words == 0).all(-1)


def less(a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = jnp.broadcast_arrays(a, b)
    return (a[..., 1] < b[..., 1]) | (a[..., 1] == b[..., 1]) & (a[..., 0] < b[..., 0])


def add(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum modulo 2^64, and whether it overflowed."""
    low = a[..., 0] + b[..., 0]
    total = jnp.stack([low, a[..., 1] + b[..., 1] + (low < a[..., 0]).astype(jnp.uint32)], -1)
    return total, less(total, a)


def multiply(a: jax.Array, b: int) -> jax.Array:
    """The full product of two numbers below 2^32, from their 16-bit halves."""
    a_high, a_low = jnp.divmod(a.astype(jnp.uint32), jnp.uint32(2**16))
    b_high, b_low = map(jnp.uint32, divmod(b, 2**16))
    total = jnp.stack([a_low * b_low, a_high * b_high], -1)
    for middle in (a_low * b_high, a_high * b_low):
        total, _ = add(total, jnp.stack([middle << 16, middle >> 16], -1))
    return total
