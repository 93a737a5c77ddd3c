"""Checking an argument's shape with chex, and saying what was wrong in the user's terms."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp

from cmfjax.errors import InputError


def expect_shape(name: str, x: Any, *shapes: Sequence[Any], meaning: str) -> None:
    """`x` must have one of `shapes`, in which None is any size and `...` any axes."""
    if not hasattr(x, "shape"):
        x = jax.ShapeDtypeStruct(jnp.shape(x), jnp.float32)
    for shape in shapes:
        try:
            chex.assert_shape(x, tuple(shape))
        except AssertionError:
            continue
        return
    words = {None: "any", ...: "..."}
    wanted = dict.fromkeys(", ".join(str(words.get(n, n)) for n in shape) for shape in shapes)
    listed = " or ".join(f"[{shape}]" for shape in wanted)
    raise InputError(f"{name} has shape {list(x.shape)}, but must be {listed}: {meaning}")


def same_structure(a: Any, b: Any) -> bool:
    first: object = jax.tree.structure(a)
    return first == jax.tree.structure(b)
