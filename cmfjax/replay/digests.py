"""64 bits for each leaf of a state, computed where the state is."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cmfjax._numeric.bits import mixed
from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.errors import InputError

_LANE_SEEDS = (0x9E3779B9, 0x7F4A7C15)


@pytree
class Digest:
    leaves: tuple[str, ...] = field(metadata=STATIC)
    """Each leaf's path in the state."""
    words: jax.Array
    """uint32 `[leaves, 2]`, after the axis of steps if `lax.scan` stacked it."""
    run: jax.Array | int = 0
    """Its place under `vmap`, which tells an axis of runs from one of steps."""


def digest(state: Any) -> Digest:
    """64 bits for each leaf of `state`. It is pure, so a step under `lax.scan` can return it."""
    words = words_of(state)
    return Digest(names_of(state), words, _run_of(words))


@jax.custom_batching.custom_vmap
def _run_of(words: jax.Array) -> jax.Array:
    return jnp.int32(0)


@_run_of.def_vmap
def _runs_of(size: int, _: Any, words: jax.Array) -> tuple[jax.Array, bool]:
    return size * _run_of(words) + jnp.arange(size, dtype=jnp.int32), True


def names_of(state: Any) -> tuple[str, ...]:
    paths = (path for path, _ in jax.tree.leaves_with_path(state))
    return tuple(jax.tree_util.keystr(p, simple=True, separator=".") or "state" for p in paths)


def words_of(state: Any, wide_numbers: bool = False) -> jax.Array:
    """A Python number counts as the array that JAX makes of it, or with `wide_numbers` NumPy."""
    if not (names := names_of(state)):
        raise InputError("the state has no leaves to record")
    leaves = [leaf if wide_numbers else _as_jax_has_it(leaf) for leaf in jax.tree.leaves(state)]
    return _digest_leaves([*map(_on_device, names, leaves)])


def _as_jax_has_it(leaf: Any) -> Any:
    fits = type(leaf) in (float, complex) or (type(leaf) is int and -(2**31) <= leaf < 2**31)
    return jnp.asarray(leaf) if fits else leaf


def _on_device(name: str, leaf: Any) -> jax.Array | np.ndarray:
    if isinstance(leaf, jax.Array):
        return leaf
    host = np.asarray(leaf)
    if host.dtype.kind in "OSU":
        raise InputError(f"the leaf {name} is a {type(leaf).__name__}, not an array or a number")
    # Without x64, JAX would round a 64-bit value, and hide a change in its low bits.
    return np.ascontiguousarray(host).reshape(-1).view(np.uint32) if host.itemsize > 4 else host


def _words(leaf: jax.Array) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    elif jnp.iscomplexobj(leaf):
        leaf = jnp.stack([leaf.real, leaf.imag], axis=-1)
    if leaf.dtype.itemsize == 1:  # booleans and types of 8 bits or fewer, which float32 holds
        leaf = leaf.astype(jnp.float32)
    unsigned = jnp.uint16 if leaf.dtype.itemsize == 2 else jnp.uint32
    return lax.bitcast_convert_type(leaf, unsigned).astype(jnp.uint32).reshape(-1)


@jax.jit
def _digest_leaves(leaves: list[jax.Array]) -> jax.Array:
    def lanes(words: jax.Array) -> jax.Array:
        # An integer sum is the same in any order, so neither device nor sharding affects it.
        position = jnp.arange(1, words.size + 1, dtype=jnp.uint32)
        both = [mixed(words ^ position * jnp.uint32(seed)) for seed in _LANE_SEEDS]
        return jnp.stack([lane.sum(dtype=jnp.uint32) for lane in both])

    return jnp.stack([lanes(_words(leaf)) for leaf in leaves])
