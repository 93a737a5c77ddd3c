"""Products with matrices held in 8 or 4 bits. The kernels serve one vector, as in decoding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from cmfjax._numeric.integers import ceil_div
from cmfjax.kernels.dispatch import Impl, picks_kernel, takes
from cmfjax.kernels.mosaic import LANES, floats, lanes, launch, span, with_derivative_of

_ROWS_A_BLOCK, _WIDEST_PIECE = 4, 1024
_GROUP, _GROUPS_A_BLOCK, _WORD = 32, 8, 8


@partial(jax.jit, static_argnames=("precision", "impl"))
def int8_product(
    values: jax.Array,
    scales: jax.Array,
    x: jax.Array,
    *,
    precision: str = "highest",
    impl: Impl = "auto",
) -> jax.Array:
    """`x @ W.T` for `x` `[..., in]`, where `W` is `values` `[out, in]` times `scales` `[out]`."""
    chex.assert_shape(values, (len(scales), x.shape[-1]))
    # Rows must start on the boundary that a vector load needs.
    fits = _is_one_vector(x) and x.size >= LANES and x.size % 16 == 0
    multiply: Callable[..., jax.Array] = partial(_int8_reference, precision)
    if picks_kernel("int8_product", impl, fits):
        multiply = with_derivative_of(multiply, _int8_kernel)
    product = multiply(values, x.astype(jnp.float32))
    return product * jnp.broadcast_to(scales, product.shape)


@partial(jax.jit, static_argnames=("precision", "impl"))
def int4_product(
    nibbles: jax.Array,
    scales: jax.Array,
    x: jax.Array,
    *,
    precision: str = "highest",
    impl: Impl = "auto",
) -> jax.Array:
    """`x @ W.T` for `x` `[..., in]`, where `W` is `nibble - 8` times one scale for 32 columns.

    `nibbles` is `[out, groups, 16]`, even columns in the low halves. `scales` is `[out, groups]`.
    """
    chex.assert_shape(nibbles, (*scales.shape, _GROUP // 2))
    chex.assert_axis_dimension(x, -1, scales.shape[1] * _GROUP)
    multiply: Callable[..., jax.Array] = partial(_int4_reference, precision)
    if picks_kernel("int4_product", impl, _is_one_vector(x) and len(scales) >= LANES):
        multiply = with_derivative_of(multiply, _int4_kernel)
    return multiply(nibbles, scales.astype(jnp.float32), x.astype(jnp.float32))


def int4_halves(nibbles: jax.Array, scales: jax.Array) -> list[jax.Array]:
    """The even and the odd columns, in float32."""
    return [
        (half.astype(jnp.float32) - 8) * scales[..., None] for half in (nibbles & 15, nibbles >> 4)
    ]


def _is_one_vector(x: jax.Array) -> bool:
    return takes(x) and x.size == x.shape[-1]


def _multiply(matrix: jax.Array, x: jax.Array, precision: str) -> jax.Array:
    flat = x.reshape(-1, x.shape[-1])
    if flat.shape[0] == 1:
        # Written as a reduction, XLA fuses the widening into it and never stores the matrix.
        product = (matrix * flat).sum(1)
    else:
        product = lax.dot_general(flat, matrix, (((1,), (1,)), ((), ())), precision)
    return product.reshape(*x.shape[:-1], len(matrix))


def _int8_reference(precision: str, values: jax.Array, x: jax.Array) -> jax.Array:
    return _multiply(values.astype(jnp.float32), x, precision)


def _int4_reference(
    precision: str, nibbles: jax.Array, scales: jax.Array, x: jax.Array
) -> jax.Array:
    # Taking `x` apart is cheaper than interleaving the matrix.
    even, odd = (half.reshape(len(half), -1) for half in int4_halves(nibbles, scales))
    return _multiply(even, x[..., 0::2], precision) + _multiply(odd, x[..., 1::2], precision)


def _multiply_int8(block: jax.Array, _: jax.Array, values: Any, x: Any, output: Any) -> None:
    """The threads share each of a few rows."""
    count, size = values.shape
    width = min(1 << size.bit_length() - 1, _WIDEST_PIECE)
    rows = [block * _ROWS_A_BLOCK + offset for offset in range(_ROWS_A_BLOCK)]

    def add_piece(piece: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        # The last piece slides back to fit, and leaves out the columns that it sees again.
        start = jnp.minimum(piece * width, size - width)
        columns = span(start, width)
        fresh = jnp.where(start + lanes(width) >= piece * width, x[columns], 0.0)
        return [
            total + values[jnp.minimum(row, count - 1), columns].astype(jnp.float32) * fresh
            for row, total in zip(rows, sums, strict=True)
        ]

    sums = lax.fori_loop(
        0, ceil_div(size, width), add_piece, [jnp.zeros(width, x.dtype)] * len(rows)
    )
    for row, total in zip(rows, sums, strict=True):
        output[row] = total.sum()


def _int8_kernel(values: jax.Array, x: jax.Array) -> jax.Array:
    blocks = ceil_div(len(values), _ROWS_A_BLOCK)
    outputs = [floats(blocks * _ROWS_A_BLOCK)]
    [product] = launch(_multiply_int8, (blocks, 1), outputs, values, x.reshape(-1))
    return product[: len(values)].reshape(*x.shape[:-1], -1)


def _multiply_int4(block: jax.Array, part: jax.Array, *refs: Any) -> None:
    """Each thread takes a few groups of one row, so that a group's scale meets only its sum."""
    words, scales, x, output = refs
    rows = span(jnp.minimum(block * LANES, scales.shape[0] - LANES), LANES)
    groups = scales.shape[1] // output.shape[0]

    def add_word(group: jax.Array, word: jax.Array, total: jax.Array) -> jax.Array:
        bits, first = words[rows, group, word], group * _GROUP + word * _WORD

        def add_nibble(place: jax.Array, total: jax.Array) -> jax.Array:
            return total + ((bits >> 4 * place & 15) - 8).astype(jnp.float32) * x[first + place]

        return lax.fori_loop(0, _WORD, add_nibble, total)

    def add_group(offset: jax.Array, total: jax.Array) -> jax.Array:
        # Loops, which LLVM unrolls: Mosaic takes many seconds to lower the same steps written out.
        group = part * groups + offset
        inner = lax.fori_loop(0, _GROUP // _WORD, partial(add_word, group), jnp.zeros_like(total))
        return total + inner * scales[rows, group]

    total = lax.fori_loop(0, groups, add_group, jnp.zeros(LANES, jnp.float32))
    output[part, span(block * LANES, LANES)] = total


def _int4_kernel(nibbles: jax.Array, scales: jax.Array, x: jax.Array) -> jax.Array:
    count, groups = scales.shape
    parts = groups // max(n for n in range(1, _GROUPS_A_BLOCK + 1) if groups % n == 0)
    blocks = ceil_div(count, LANES)
    words = lax.bitcast_convert_type(nibbles.reshape(count, groups, -1, 4), jnp.int32)
    outputs = [floats(parts, blocks * LANES)]
    [sums] = launch(_multiply_int4, (blocks, parts), outputs, words, scales, x.reshape(-1))
    # The last block slid back to fit, so its first rows repeat earlier ones.
    product, last = sums.sum(0), (blocks - 1) * LANES
    product = jnp.concatenate([product[:last], product[last + -count % LANES :]])
    return product.reshape(*x.shape[:-1], -1)
