"""What the device holds between steps, and how large it is."""

from collections.abc import Iterable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax._numeric.pytrees import pytree
from cmfjax.engine.shapes import Shapes
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.kinds import LayerKind
from cmfjax.model.nn.recurrent import Memory
from cmfjax.model.settings import BF16

_CPU_BUDGET, _SHARE_OF_DEVICE, _LEAST_TOKENS = 1 << 28, 0.1, 4096


@pytree
class KeysValues:
    """An attention layer's pool of pages, in the layout of `kernels.paged`."""

    keys: jax.Array
    values: jax.Array

    def written(self, places: jax.Array, k: jax.Array, v: jax.Array) -> "KeysValues":
        """With `k` and `v` `[..., kv_heads, head_dim]` at `places` `[...]`."""
        page, slot = jnp.divmod(places, self.values.shape[2])
        if self.keys.dtype == jnp.uint16:
            k, v = k.astype(jnp.bfloat16), v.astype(jnp.bfloat16)
        # A hidden value still meets a weight of 0, where a NaN would reach the page's next user.
        # So its key carries the fault, to the queries that do see it.
        finite = jnp.isfinite(v).all(-1, keepdims=True)
        k, v = jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0)
        k, v = (lax.bitcast_convert_type(x, self.keys.dtype) for x in (k, v))
        return KeysValues(
            self.keys.at[page, :, :, slot].set(k, mode="drop", unique_indices=True),
            self.values.at[page, :, slot].set(v, mode="drop", unique_indices=True),
        )


@pytree
class State:
    tokens: jax.Array
    """`[pages, page]`: the token at each place. A step finds here what the one before it picked."""
    layers: tuple["Pool", ...]


Pool: TypeAlias = KeysValues | Memory
"""A layer's pages, or its memory for each seat."""


def _stored_dtype(config: ModelConfig) -> jnp.dtype:
    """On a CPU, XLA would widen a whole pool of real bfloat16 in order to write to it."""
    return jnp.dtype(jnp.uint16 if config.precision == BF16 else jnp.float32)


def bytes_a_token(config: ModelConfig) -> int:
    keys = sum(kind.keys_width for kind in config.kinds if kind.attends)
    return 2 * max(keys, config.head_dim) * _stored_dtype(config).itemsize


def default_budget(config: ModelConfig, shapes: Shapes, longest: int) -> int:
    """Bytes for pages. They hold a request of `longest` tokens, and no more than rows can use."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    a_page = bytes_a_token(config) * shapes.page
    usual = (int(_SHARE_OF_DEVICE * limit) if limit else _CPU_BUDGET) // a_page
    useful = 2 * shapes.rows * shapes.pages_for(shapes.context)
    return min(max(usual, least_pages(shapes, longest)), useful) * a_page


def least_pages(shapes: Shapes, longest: int) -> int:
    """A power of two, since each size of pool is compiled for."""
    return 1 << (shapes.pages_for(max(longest, _LEAST_TOKENS)) - 1).bit_length()


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _empty_layer(config: ModelConfig, kind: LayerKind, pages: int, page: int, seats: int) -> Pool:
    if not kind.attends:
        return config.layout.whole(Memory.empty(config, kind, seats))
    zeros = partial(jnp.zeros, dtype=_stored_dtype(config))
    keys = zeros((pages, kind.kv_heads, kind.head_dim, page))
    return config.layout.whole(KeysValues(keys, zeros(keys.mT.shape)))


def empty_state(
    config: ModelConfig, shapes: Shapes, pages: int, kinds: Iterable[LayerKind]
) -> State:
    tokens = config.layout.whole(jnp.zeros((pages, shapes.page), jnp.int32))
    sizes = pages, shapes.page, shapes.seats
    return State(tokens, tuple(_empty_layer(config, kind, *sizes) for kind in kinds))
