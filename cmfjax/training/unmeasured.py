"""Fields that read as NaN until measured, yet never put a NaN among a tree's leaves.

`jax_debug_nans` stops at any NaN that leaves a jitted function, so such a field travels in
another form.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

Class = TypeVar("Class", bound=type)


@dataclass
class Disguised:
    """A dataclass field, held as `hide` gives it and read through `show`."""

    hide: Callable[[Any], Any]
    show: Callable[[Any], Any]

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            raise AttributeError(self.name)  # which tells `dataclass` that there is no default
        return _convert(self.show, vars(instance)[self.name])

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.name] = _convert(self.hide, value)


def _convert(change: Callable[[Any], Any], leaf: Any) -> Any:
    # A tree of shapes or of shardings has no values to convert.
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return leaf
    with jax.debug_nans(False):
        return change(leaf)


def as_bits() -> Any:
    """Float32 held as its own bits, which are all that a replay digest sees."""

    def cast(source: type, target: type) -> Callable[[Any], Any]:
        return lambda x: x.view(target) if x.dtype == source else x

    return Disguised(cast(np.float32, np.uint32), cast(np.uint32, np.float32))


def as_negative() -> Any:
    """A ratio, held as -1 while it is unmeasured."""

    def where(x: Any) -> Callable[..., Any]:
        return jnp.where if isinstance(x, jax.Array) else np.where

    return Disguised(lambda x: where(x)(x >= 0, x, -1), lambda x: where(x)(x >= 0, x, np.nan))


def from_held(cls: type, held: dict[str, Any]) -> Any:
    """An instance whose fields are already in their held form."""
    instance: Any = object.__new__(cls)
    vars(instance).update(held)
    return instance


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def disguising_pytree(cls: Class) -> Class:
    """Like `pytree`, with the held form of each field as its leaf."""
    described: Any = dataclass(frozen=True)(cls)
    static = [f.name for f in fields(described) if f.metadata.get("static")]
    data = [f.name for f in fields(described) if f.name not in static]

    def flatten(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
        held = vars(tree)
        children = [(jax.tree_util.GetAttrKey(name), held[name]) for name in data]
        return children, tuple(held[name] for name in static)

    def unflatten(structure: Any, children: Any) -> Any:
        return from_held(cls, dict(zip(static + data, (*structure, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls
