"""Products of bfloat16 operands, summed in float32, in the backward pass too.

JAX's own rule would multiply a float32 cotangent, at the speed of float32. A `custom_vjp` would
forbid forward mode, so tangents go through a primitive whose transpose is another such product.
"""

from functools import cache, partial
from string import ascii_uppercase
from typing import Any

import cpuinfo
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cmfjax.model.settings import BF16

_BEFORE_AMPERE = ("5.", "6.", "7.")
Axes = tuple[str, str, str]
"""The letters of the two operands and of the result, as in `einsum`."""


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def narrow_product(x: jax.Array, weight: jax.Array, axis: int) -> jax.Array:
    """`x` `[rows, in]` times `weight`, whose inputs lie along `axis`."""
    operands = x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16)
    return lax.dot_general(*operands, (((1,), (axis,)), ((), ())), BF16, jnp.float32)


@partial(narrow_product.defjvp, symbolic_zeros=True)
def _tangent(axis: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x, weight), (by_x, by_weight) = primals, tangents
    product = narrow_product(x, weight, axis)
    axes = ("ri", "oi" if axis else "io", "ro")
    pairs = ((by_x, weight), (x.astype(jnp.bfloat16), by_weight))
    first, *second = (
        _product.bind(*(_varying_like(product, side) for side in pair), axes=axes, sharding=None)
        for pair in pairs
        if not any(isinstance(side, SymbolicZero) for side in pair)
    )
    return product, sum(second, first)


def _varying_like(like: jax.Array, x: jax.Array) -> jax.Array:
    """Under `shard_map`, this is what sums a shared operand's gradient over the devices."""
    axes = jax.typeof(like).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(axes), to="varying") if axes else x


def _multiply(a: jax.Array, b: jax.Array, *, axes: Axes, sharding: Any) -> jax.Array:
    return jnp.einsum(
        "{},{}->{}".format(*axes),
        a.astype(jnp.bfloat16),
        b.astype(jnp.bfloat16),
        precision=BF16,
        preferred_element_type=jnp.float32,
        out_sharding=sharding,
    )


def _transpose(cotangent: Any, a: Any, b: Any, *, axes: Axes, sharding: Any) -> tuple:
    if isinstance(cotangent, ad.Zero):
        return None, None

    def back(like: Any, *operands: jax.Array, axes: Axes) -> jax.Array:
        mesh = jax.typeof(cotangent).sharding.mesh
        split = jax.NamedSharding(mesh, like.sharding.spec) if mesh.explicit_axes else None
        return _product.bind(*operands, axes=axes, sharding=split).astype(like.dtype)

    left, right, result = axes
    if ad.is_undefined_primal(a):
        return back(a.aval, cotangent, b, axes=(result, right, left)), None
    return None, back(b.aval, a, cotangent, axes=(left, result, right))


def _batch(operands: tuple, mapped: tuple, *, axes: Axes, sharding: Any) -> tuple[jax.Array, int]:
    new = next(letter for letter in ascii_uppercase if letter not in "".join(axes))
    grown = [
        own if at is None else own[:at] + new + own[at:]
        for own, at in zip(axes, (*mapped, 0), strict=True)
    ]
    split = sharding and sharding.update(spec=jax.P(None, *sharding.spec))
    return _product.bind(*operands, axes=tuple(grown), sharding=split), 0


_product = Primitive("narrow_product")
_product.def_impl(_multiply)
_product.def_abstract_eval(
    lambda *types, **params: jax.make_jaxpr(partial(_multiply, **params))(*types).out_avals[0]
)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.defjvp(
    _product,
    lambda tangent, a, b, **params: _product.bind(tangent, b, **params),
    lambda tangent, a, b, **params: _product.bind(a, tangent, **params),
)
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch


@cache
def has_bf16_units() -> bool:
    """Whether this hardware multiplies bfloat16 itself, and not by widening it first."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return not str(getattr(device, "compute_capability", "")).startswith(_BEFORE_AMPERE)
    return "avx512_bf16" in cpuinfo.get_cpu_info().get("flags", ())
