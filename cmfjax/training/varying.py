"""Under `shard_map`, a loop's carry must differ across the same devices on every turn."""

from typing import Any

import jax
from jax import lax


def _axes(leaf: Any) -> frozenset:
    return jax.typeof(leaf).manual_axis_type.varying


def alike(model: Any, tree: Any) -> Any:
    """`tree`, marked as differing across every axis that some leaf of `model` does."""
    axes = frozenset().union(*map(_axes, jax.tree.leaves(model)))
    if not axes:
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _axes(x)), to="varying"), tree)
