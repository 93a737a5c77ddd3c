"""State as frozen dataclasses that JAX can map over."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

import jax

Class = TypeVar("Class", bound=type)
STATIC = {"static": True}
"""The `metadata` of a field that belongs to a tree's structure, and is not one of its leaves."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def pytree(cls: Class) -> Class:
    jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))
    return cls
