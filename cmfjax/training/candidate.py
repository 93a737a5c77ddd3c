"""An optimiser's proposed next state, before anything has judged it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cmfjax.errors import InputError
from cmfjax.pytrees import pytree
from cmfjax.training.anchors import Variables


@pytree
class Trainable:
    """What a refusal rolls back together."""

    params: Any
    opt_state: optax.OptState
    model_state: Any = None

    @property
    def variables(self) -> Variables:
        return (self.params,) if self.model_state is None else (self.params, self.model_state)


def tree_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(jax.eval_shape(lambda: tree))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def _is_sound(new: Any, old: Any) -> jax.Array:
    if not jnp.issubdtype(new.dtype, jnp.inexact):
        return jnp.bool_(True)
    if new.ndim == 0:
        # Line searches and plateau schedules keep a scalar that starts at infinity.
        return jnp.isfinite(new) | (new == old)
    # Only NaN and infinity survive this subtraction, and a sum is far faster than `all`.
    return (new - new).sum() == 0


def propose(
    optimizer: optax.GradientTransformation,
    current: Trainable,
    grads: Any,
    loss: jax.Array,
    scale: jax.Array,
    model_state: Any,
    extra_args: dict[str, Any],
) -> tuple[Trainable, jax.Array]:
    """The candidate, and whether it and the loss are free of NaN and infinity."""
    if model_state is not None and current.model_state is None:
        raise InputError("update was given a model_state, so give the starting one to init")
    updates, opt_state = optimizer.update(grads, current.opt_state, current.params, **extra_args)
    updates = jax.tree.map(lambda u: u * scale.astype(u.dtype), updates)
    candidate = Trainable(
        optax.apply_updates(current.params, updates),
        opt_state,
        current.model_state if model_state is None else model_state,
    )
    candidate = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), candidate)
    sound = jax.tree.leaves(jax.tree.map(_is_sound, candidate, current))
    return candidate, jnp.stack([jnp.isfinite(loss).all(), *sound]).all()
