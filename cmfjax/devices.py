"""Spreading work over several devices, on one host or many.

A `Layout` splits batches by rows over a `Mesh`, and every device runs the same program on its own
rows. With no mesh, each of its methods leaves its argument as it is.

Each device gets the usual number of rows and a copy of every page. The guard judges the summed
gradient, so all devices accept or refuse alike. One sequence is no faster, and a trace needs the
whole model on one device. With several hosts, call `jax.distributed.initialize`, and run the same
program with the same inputs on each.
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
class Layout:
    mesh: Mesh | None = None
    shard_weights: bool = False

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def place(self, weights: Tree) -> Tree:
        return jax.tree.map(lambda leaf: self._put(leaf, self._cut(np.shape(leaf))), weights)

    def whole(self, tree: Tree) -> Tree:
        """A full copy on every device, which any host can read."""
        return jax.tree.map(lambda leaf: self._put(leaf, _WHOLE), tree)

    def by_rows(self, tree: Tree) -> Tree:
        """Each device gets its share of the leading axis, if that divides evenly."""
        if len(jax.tree.leaves(tree)[0]) % self.count:
            return tree
        return jax.tree.map(lambda leaf: self._put(leaf, _ROWS), tree)

    def fetch(self, tree: Tree) -> Tree:
        """`tree` as NumPy arrays, on every host."""
        return jax.device_get(self.whole(tree) if jax.process_count() > 1 else tree)

    def paced(self, tree: Tree) -> Tree:
        """`tree`, computed first if the devices are CPUs, whose queued collectives can deadlock."""
        on_cpus = self.mesh is not None and self.mesh.devices.flat[0].platform == "cpu"
        return jax.block_until_ready(tree) if on_cpus else tree

    def map_rows(self, function: Callable[[Any, Any], Tree], shared: Any, rows: Any) -> Tree:
        """`function(shared, rows)`, where each device gets all of `shared` and some of `rows`.

        The leaves of `rows` and of the result have one leading axis. No row may affect another.
        """
        if self.mesh is None:
            return function(shared, rows)
        size = len(jax.tree.leaves(rows)[0])
        if spare := -size % self.count:
            rows = jax.tree.map(lambda x: jnp.concatenate([x, jnp.repeat(x[-1:], spare, 0)]), rows)
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=(_WHOLE, _ROWS), out_specs=_ROWS, check_vma=False
        )
        return jax.tree.map(lambda x: x[:size], mapped(shared, rows))

    def _cut(self, shape: tuple[int, ...]) -> PartitionSpec:
        """A matrix is cut along the first axis that divides evenly. All else stays whole."""
        even = [axis for axis, size in enumerate(shape) if size % self.count == 0]
        if not self.shard_weights or len(shape) < 2 or not even:
            return _WHOLE
        return PartitionSpec(*[None] * even[0], _AXIS)

    def _put(self, leaf: Any, spec: PartitionSpec) -> jax.Array:
        if self.mesh is None:
            return leaf
        sharding = NamedSharding(self.mesh, spec)
        if isinstance(leaf, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(leaf, sharding)
        if jax.process_count() > 1:
            # `device_put` would compare the hosts' copies, which is slow and refuses any NaN.
            return jax.jit(_unchanged, out_shardings=sharding)(leaf)
        return jax.device_put(leaf, sharding)


def _unchanged(leaf: jax.Array) -> jax.Array:
    return leaf


ONE_DEVICE = Layout()
# Part of jit's cache key, so that a program for one device is never reused for several.
default_layout = jax.make_user_context(ONE_DEVICE)


@contextmanager
def use(mesh: Mesh | int | None = None, *, shard_weights: bool = False) -> Iterator[Mesh]:
    """Models loaded in this block train, route and generate on the devices of `mesh`.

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
    flat = Mesh(np.array(members), (_AXIS,))
    with default_layout(Layout(flat, shard_weights) if len(members) > 1 else ONE_DEVICE):
        yield flat


def current() -> Layout:
    """What `use` chose. The inside of a `shard_map` is one device."""
    return ONE_DEVICE if jax.sharding.get_abstract_mesh().manual_axes else default_layout.value


def place(weights: Tree) -> Tree:
    """Put weights, or a training state, where `use` wants them. It works under `jit` too."""
    return current().place(weights)
