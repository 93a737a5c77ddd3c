"""An optimiser's proposed next state, before anything has judged it."""

import math
from collections import defaultdict
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cmfjax._numeric.pytrees import pytree
from cmfjax._numeric.shapes import expect_shape, same_structure
from cmfjax.errors import InputError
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


def _faults(new: jax.Array, old: jax.Array) -> jax.Array:
    """NaN where `new` has become NaN or infinite, and else 0.

    An infinity may stay: a masked logit is one, and so is a line search's first value.
    """
    stays = new == jnp.broadcast_to(old, new.shape).astype(new.dtype)
    return jnp.where(stays, 0, abs(new - new)).astype(jnp.float32)


def _is_sound(new: Any, old: Any, like_params: Any) -> jax.Array:
    """A parameter and its moments are read in one pass."""
    together = defaultdict(list)

    def read(part: Any, was: Any) -> None:
        pairs = zip(jax.tree.leaves(part), jax.tree.leaves(was), strict=True)
        for place, (leaf, before) in enumerate(pairs):
            if jnp.issubdtype(leaf.dtype, jnp.inexact):
                together[place, leaf.shape].append(_faults(leaf, before))

    jax.tree.map(read, new, old, is_leaf=lambda node: same_structure(node, like_params))
    totals = (_total(reduce(jnp.add, parts)) for parts in together.values())
    return reduce(jnp.add, totals, jnp.float32(0)) == 0


def _total(x: jax.Array) -> jax.Array:
    """On a CPU, XLA's sum takes twice as long as its product with ones."""
    is_plain = (
        jax.default_backend() == "cpu" and x.ndim > 1 and not any(jax.typeof(x).sharding.spec)
    )
    return (jnp.dot(x, jnp.ones(x.shape[-1], x.dtype)) if is_plain else x).sum()


def _expect_shapes(what: str, found: Any, wanted: Any, per_example: bool = False) -> None:
    """Optax would broadcast a mistaken leaf, and apply it."""
    if not same_structure(found, wanted):
        return  # as under `optax.lookahead`; any other optimiser names the difference itself
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True)
    for (path, leaf), model in pairs:
        shape = jnp.shape(model)
        batch = (None,) if per_example and jnp.ndim(leaf) == len(shape) + 1 else ()
        name = f"{what} of params{jax.tree_util.keystr(path)}"
        expect_shape(name, leaf, (*batch, *shape), meaning="the shape of that parameter")


def propose_updates(
    optimizer: optax.GradientTransformation,
    current: Trainable,
    grads: Any,
    loss: jax.Array,
    scale: jax.Array,
    model_state: Any,
    extra_args: dict[str, Any],
) -> tuple[Any, Trainable, jax.Array]:
    """The scaled updates, the candidate that they give, and whether it and the loss are finite."""
    if model_state is not None and current.model_state is None:
        raise InputError("update was given a model_state, so give the starting one to init")
    # Private optimisers take a gradient for each example, and reduce them.
    _expect_shapes("the gradient", grads, current.params, per_example=True)
    updates, opt_state = optimizer.update(grads, current.opt_state, current.params, **extra_args)
    _expect_shapes("the update", updates, current.params)
    updates = jax.tree.map(lambda u: u * scale.astype(u.dtype), updates)
    candidate = Trainable(
        None if current.params is None else optax.apply_updates(current.params, updates),
        opt_state,
        current.model_state if model_state is None else model_state,
    )
    candidate = as_arrays(candidate)
    sound = jnp.isfinite(loss).all() & _is_sound(candidate, current, updates)
    if current.params is None:
        sound &= _is_sound(updates, jax.tree.map(jnp.zeros_like, updates), updates)
    return updates, candidate, sound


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
    return propose_updates(optimizer, current, grads, loss, scale, model_state, extra_args)[1:]


def as_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x), tree)
