"""What the Mosaic GPU kernels share.

A block is one warpgroup, and its values are vectors of a multiple of 128 elements. Blocks never
add to one another's results: each writes its own, and XLA combines them. So no sum depends on the
order in which blocks run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.kernels.dispatch import stand_in

LANES = 128
LOWEST = float(jnp.finfo(jnp.float32).min)
"""A floor for peaks, so that subtracting one from `-inf` gives no NaN."""


def launch(
    body: Callable[..., None], grid: tuple[int, int], outputs: Sequence[Any], *operands: jax.Array
) -> tuple[jax.Array, ...]:
    """Run `body(i, j, *operand_refs, *output_refs)` at every point of `grid`."""
    # Imported late: it takes a good part of a second, and most runs need no kernel.
    from jax.experimental.pallas import mosaic_gpu

    def block(*refs: Any) -> None:
        # One axis, since CUDA allows the others only 65,535 blocks.
        index, width = lax.axis_index("block"), jnp.int32(grid[1])
        body(lax.div(index, width), lax.rem(index, width), *refs)

    block.__name__ = body.__name__
    semantics = mosaic_gpu.LoweringSemantics.Warpgroup
    kernel = mosaic_gpu.kernel(
        block,
        out_type=tuple(outputs),
        grid=(grid[0] * grid[1],),
        grid_names=("block",),
        compiler_params=mosaic_gpu.CompilerParams(lowering_semantics=semantics),
        interpret=_interpreter(mosaic_gpu) if stand_in.value == "interpret" else None,
    )
    return kernel(*operands)


def over_samples(
    body: Callable[..., None],
    batch: Sequence[int],
    shapes: Sequence[tuple[int, ...]],
    *operands: jax.Array,
    width: int = 1,
) -> list[jax.Array]:
    """Give each thread one sample of `batch`, which becomes the last axis of every float32 ref.

    `shapes` are those of one sample's results, and `width` blocks share each group of samples.
    """
    count = math.prod(batch)
    flat = (x.astype(jnp.float32).reshape(count, *x.shape[len(batch) :]) for x in operands)
    by_lane = [pad_lanes(jnp.moveaxis(x, 0, -1)) for x in flat]
    padded = by_lane[0].shape[-1]
    outputs = [floats(*shape, padded) for shape in shapes]
    results = launch(body, (padded // LANES, width), outputs, *by_lane)
    return [jnp.moveaxis(x[..., :count], -1, 0).reshape((*batch, *x.shape[:-1])) for x in results]


def _interpreter(mosaic_gpu: Any) -> Any:
    if hasattr(mosaic_gpu, "InterpretGPUParams"):
        return mosaic_gpu.InterpretGPUParams(detect_races=True)
    from jax._src.pallas.mosaic_gpu.interpret import params  # jax 0.10 does not export it

    return params.InterpretGPUParams(detect_races=True)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def span(start: jax.Array | int, size: int) -> Any:
    return jax.ds(start, size)


def lanes(size: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (size,), 0)


def pad_lanes(x: jax.Array, mode: str = "constant") -> jax.Array:
    """Widen the last axis to whole vectors, which also aligns each row for vector loads."""
    spare = -x.shape[-1] % LANES
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)], mode) if spare else x


def with_derivative_of(
    reference: Callable[..., Any], kernel: Callable[..., Any]
) -> Callable[..., Any]:
    """For a kernel that has no gradient of its own: under differentiation the reference runs."""
    wrapped = jax.custom_jvp(kernel)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return wrapped
