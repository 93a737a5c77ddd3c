"""Spreading work over several devices, on one host or many.

Inside `use`, batches are split by rows over a `Mesh`, and every device runs the same program on
its own rows. Outside it, each function here leaves its argument as it is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cmfjax.errors import InputError

__all__ = ["place", "use"]

Tree = TypeVar("Tree")
_AXIS = "data"
_ROWS, _WHOLE = PartitionSpec(_AXIS), PartitionSpec()


@dataclass(frozen=True)
class _Layout:
    mesh: Mesh
    shard_weights: bool

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.mesh, spec)

    def weight_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """A matrix is cut along the first axis that divides evenly. All else stays whole."""
        even = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if not self.shard_weights or len(shape) < 2 or not even:
            return self.sharding(_WHOLE)
        return self.sharding(PartitionSpec(*[None] * even[0], _AXIS))


# Part of jit's cache key, so that a program for one device is never reused for several.
_chosen = jax.make_user_context(None)


@contextmanager
def use(mesh: Mesh | int | None = None, *, shard_weights: bool = False) -> Iterator[Mesh]:
    """Train, route, generate and gate on the devices of `mesh`, in this thread.

    Args:
        mesh: A mesh of any shape, or a number of devices. By default all of them, which after
            `jax.distributed.initialize` means those of every host.
        shard_weights: Keep a share of each matrix on each device, and gather it only for use.
    """
    if isinstance(mesh, Mesh):
        members = list(mesh.devices.flat)
    elif mesh is None or 1 <= mesh <= jax.device_count():
        members = jax.devices()[:mesh]
    else:
        raise InputError(f"asked for {mesh} devices, but JAX sees {jax.device_count()}")
    if len({device.process_index for device in members}) < jax.process_count():
        raise InputError("the mesh needs at least one device of every process")
    layout = _Layout(Mesh(np.array(members), (_AXIS,)), shard_weights)
    with _chosen(layout if len(members) > 1 else None):
        yield layout.mesh


def _layout() -> _Layout | None:
    """None on one device, which includes the inside of a `shard_map`."""
    layout = _chosen.value
    return None if layout is None or jax.sharding.get_abstract_mesh().manual_axes else layout


def count() -> int:
    return 1 if (layout := _layout()) is None else layout.mesh.size


def place(weights: Tree) -> Tree:
    """Put weights, or a training state, where `use` wants them. It works under `jit` too."""
    if (layout := _layout()) is None:
        return weights
    return jax.tree.map(lambda leaf: _put(leaf, layout.weight_sharding(np.shape(leaf))), weights)


def whole(tree: Tree) -> Tree:
    """A full copy on every device, which any host can read."""
    if (layout := _layout()) is None:
        return tree
    return jax.tree.map(lambda leaf: _put(leaf, layout.sharding(_WHOLE)), tree)


def by_rows(tree: Tree) -> Tree:
    """Each device gets its share of the leading axis, if that divides evenly."""
    if (layout := _layout()) is None or len(jax.tree.leaves(tree)[0]) % layout.mesh.size:
        return tree
    return jax.tree.map(lambda leaf: _put(leaf, layout.sharding(_ROWS)), tree)


def fetch(tree: Tree) -> Tree:
    """`tree` as NumPy arrays, on every host."""
    return jax.device_get(whole(tree) if jax.process_count() > 1 else tree)


@contextmanager
def alone(weights: Tree) -> Iterator[Tree]:
    """Work on one device for a while, with a copy of `weights` there. Taps need that."""
    if _layout() is not None:
        weights = jax.tree.map(lambda leaf: jnp.asarray(fetch(leaf)), weights)
    with _chosen(None):
        yield weights


def _put(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if isinstance(leaf, jax.core.Tracer):
        return jax.lax.with_sharding_constraint(leaf, sharding)
    if jax.process_count() > 1:
        # `device_put` would compare the hosts' copies, which is slow and refuses any NaN.
        return jax.jit(_unchanged, out_shardings=sharding)(leaf)
    return jax.device_put(leaf, sharding)


def _unchanged(leaf: jax.Array) -> jax.Array:
    return leaf


def map_rows(function: Callable[[Any, Any], Tree], shared: Any, rows: Any) -> Tree:
    """`function(shared, rows)`, where each device gets all of `shared` and some of `rows`.

    The leaves of `rows` and of the result have one leading axis. No row may affect another.
    """
    if (layout := _layout()) is None:
        return function(shared, rows)
    size = len(jax.tree.leaves(rows)[0])
    if spare := -size % layout.mesh.size:
        rows = jax.tree.map(lambda x: jnp.concatenate([x, jnp.repeat(x[-1:], spare, 0)]), rows)
    mapped = jax.shard_map(
        function, mesh=layout.mesh, in_specs=(_WHOLE, _ROWS), out_specs=_ROWS, check_vma=False
    )
    return jax.tree.map(lambda x: x[:size], mapped(shared, rows))
