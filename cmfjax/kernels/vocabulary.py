"""Walking over logits `[rows, V]`: row by row on a CPU, and tile by tile in a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax import devices
from cmfjax._numeric.integers import ceil_div
from cmfjax.kernels.mosaic import LANES, LOWEST, lanes, launch, span

# 16 logits for each thread: a tile stays in registers, so memory is read once.
_TILE = 2048
_WIDE = 4096


def widened(logits: jax.Array) -> jax.Array:
    return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))


def over_positions(reduce: Callable[..., Any], logits: jax.Array, other: jax.Array) -> Any:
    """Apply `reduce` to `[rows, V]`, whatever the leading axes, and on each device to its rows."""
    positions = logits.shape[:-1]
    flat = [x.reshape(logits[..., 0].size, *x.shape[len(positions) :]) for x in (logits, other)]
    result = devices.current().map_rows(lambda _, rows: reduce(*rows), None, flat)
    return jax.tree.map(lambda x: x.reshape(positions), result)


def cache_friendly(reduce: Callable[..., Any], *logits: jax.Array) -> Any:
    """On a CPU, one row's intermediate arrays stay in the cache and a whole batch's do not."""
    if logits[0].shape[-1] < _WIDE:
        return reduce(*logits)
    return lax.platform_dependent(
        *logits, cpu=lambda *all_rows: lax.map(lambda row: reduce(*row), all_rows), default=reduce
    )


@dataclass(frozen=True)
class Tile:
    """A block's part of one row."""

    row: jax.Array
    index: jax.Array
    width: int
    real: int
    """How many of its columns are not padding."""

    @property
    def columns(self) -> Any:
        return span(self.index * _TILE, self.width)

    @property
    def tokens(self) -> jax.Array:
        return self.index * _TILE + lanes(self.width)

    def read(self, ref: Any) -> jax.Array:
        return ref[self.row, self.columns].astype(jnp.float32)

    def write(self, ref: Any, values: jax.Array) -> None:
        ref[self.row, self.columns] = values.astype(ref.dtype)

    def report(self, refs: Sequence[Any], *values: jax.Array) -> None:
        for ref, value in zip(refs, values, strict=True):
            ref[self.row, self.index] = value

    def exponentials(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The tile's peak, and `exp(logits - peak)` with zeros for padding."""
        peak = jnp.maximum(logits.max(), LOWEST)
        mass = jnp.exp(logits - peak)
        if self.real < self.width:
            mass = jnp.where(lanes(self.width) < self.real, mass, 0.0)
        return peak, mass


def tile_count(size: int) -> int:
    return ceil_div(size, _TILE)


def over_tiles(
    body: Callable[..., None], shape: tuple[int, ...], outputs: Sequence[Any], *operands: jax.Array
) -> tuple[jax.Array, ...]:
    """Run `body(tile, *refs)` on each tile of `shape`. Pad logits with copies of their edge."""
    rows, size = shape
    full, rest = divmod(size, _TILE)

    def block(row: jax.Array, index: jax.Array, *refs: Any) -> None:
        inner = partial(body, Tile(row, index, _TILE, _TILE), *refs)
        last = partial(body, Tile(row, index, rest + -rest % LANES, rest), *refs)
        if full and rest:
            lax.cond(index < full, inner, last)
        else:
            (last if rest else inner)()

    block.__name__ = body.__name__
    return launch(block, (rows, tile_count(size)), outputs, *operands)


def merge(peaks: jax.Array, totals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From each tile's peak and sum of exponentials `[rows, tiles]` to the row's."""
    peak = peaks.max(-1)
    return peak, (totals * jnp.exp(peaks - peak[:, None])).sum(-1)
