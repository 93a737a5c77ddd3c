"""Products of bfloat16 operands, summed in float32, in the backward pass too.

JAX's own rule would multiply a float32 cotangent, at the speed of float32.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.model.settings import BF16

_BEFORE_AMPERE = ("5.", "6.", "7.")


def _dot(a: jax.Array, a_axis: int, b: jax.Array, b_axis: int) -> jax.Array:
    operands = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return lax.dot_general(*operands, (((a_axis,), (b_axis,)), ((), ())), BF16, jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def narrow_product(x: jax.Array, weight: jax.Array, axis: int) -> jax.Array:
    """`x` `[rows, in]` times `weight`, whose inputs lie along `axis`."""
    return _dot(x, 1, weight, axis)


def _forward(x: jax.Array, weight: jax.Array, axis: int) -> tuple[jax.Array, tuple]:
    return _dot(x, 1, weight, axis), (x.astype(jnp.bfloat16), weight)


def _backward(axis: int, saved: tuple, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    by_weight = _dot(x, 0, cotangent, 0) if axis == 0 else _dot(cotangent, 0, x, 0)
    return _dot(cotangent, 1, weight, 1 - axis), by_weight.astype(weight.dtype)


narrow_product.defvjp(_forward, _backward)


def has_bf16_units() -> bool:
    """Whether this hardware multiplies bfloat16 itself, and not by widening it first."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return not str(getattr(device, "compute_capability", "")).startswith(_BEFORE_AMPERE)
    with suppress(OSError):
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return False
