"""Held-out inputs whose outputs an update must keep, and how the guard looks at them."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from cmfjax._numeric.integers import ceil_div
from cmfjax._numeric.pytrees import pytree
from cmfjax.errors import InputError
from cmfjax.training.metrics import Sight, compare_logits

# A readout alone takes more positions at once, since each chunk reads its whole matrix.
_CHUNK_POSITIONS, _READOUT_POSITIONS = 128, 384
Variables = tuple[Any, ...]
"""`(params,)`, or `(params, model_state)` for a model that has mutable state."""


@dataclass(frozen=True, kw_only=True)
class _Marks:
    """Optional arrays, each shaped like the labels."""

    protected: jax.Array | None = None
    """True at labels that may never be lost."""
    probes: jax.Array | None = None
    """Known answers, scored apart from the labels; negative elsewhere."""
    goals: jax.Array | None = None
    """Known answers that may never be lost; negative elsewhere."""

    def _hold_as_pytrees(self, *names: str) -> None:
        for name in names:
            if callable(function := getattr(self, name)) and not isinstance(function, Partial):
                object.__setattr__(self, name, Partial(function))


def whole(leaf: Any) -> jax.Array:
    """A full copy on every device of an explicit mesh, where a sharded array cannot be indexed."""
    leaf = jnp.asarray(leaf)
    sharding = jax.typeof(leaf).sharding
    return jax.reshard(leaf, sharding.update(spec=jax.P())) if any(sharding.spec) else leaf


def _in_chunks(look: Callable[[jax.Array], Sight], count: int, most: int) -> Sight:
    """`look` at `count` indices, `most` at a time, so that few logits exist at once."""
    chunks = ceil_div(count, most)
    size = ceil_div(count, chunks)
    indices = jnp.minimum(jnp.arange(chunks * size), count - 1).reshape(chunks, size)
    return jax.tree.map(
        lambda x: x.reshape(chunks * size, -1)[:count].reshape(-1), lax.map(look, indices)
    )


def _checked_logits(logits: jax.Array, labels: jax.Array) -> jax.Array:
    if logits.shape[:-1] != labels.shape:
        raise InputError(
            f"the model gave logits {list(logits.shape)} for anchor labels {list(labels.shape)}; "
            "it must give one vector of logits for each label"
        )
    if logits.shape[-1] < 2:
        raise InputError(
            "the model has one output, whose log-probability is always 0, so anchors would see no "
            "change; guard it with the measurement output_distance or held_out_loss"
        )
    return whole(logits)


@pytree
class ModelAnchors(_Marks):
    """Anchors for any function from parameters to logits. A check runs it twice on each input.

    Bind large frozen arrays with `jax.tree_util.Partial`, so that they stay arguments of a jitted
    step and are not compiled into it.
    """

    apply: Callable[..., jax.Array]
    """`apply(params, inputs)`, or `apply(params, model_state, inputs)`, with dropout off."""
    inputs: Any
    """A pytree of arrays with one anchor in each row."""
    labels: jax.Array
    """`[rows, ...]`: the expected index into the logits' last axis. Negative to skip."""

    def __post_init__(self) -> None:
        self._hold_as_pytrees("apply")

    def remember(self, variables: Variables) -> None:
        return None

    def look(self, old: Variables, old_memory: None, new: Variables, new_memory: None) -> Sight:
        labels = whole(self.labels)
        if any(len(leaf) != len(labels) for leaf in jax.tree.leaves(self.inputs)):
            raise InputError(f"the anchors' inputs need {len(labels)} rows, as their labels have")

        def at(rows: jax.Array) -> Sight:
            inputs = jax.tree.map(lambda leaf: whole(leaf)[rows], self.inputs)
            both = (_checked_logits(self.apply(*v, inputs), labels[rows]) for v in (old, new))
            return compare_logits(*both)

        return _in_chunks(at, len(labels), max(_CHUNK_POSITIONS // math.prod(labels.shape[1:]), 1))

    def place(self, position: int) -> str:
        row, *rest = np.unravel_index(position, self.labels.shape)
        return ", ".join([f"anchor {row}", *(f"position {index}" for index in rest)])


@pytree
class Anchors(_Marks):
    """Anchors for a model whose last stage is frozen. A check runs `features` only once.

    Bind large arrays with `jax.tree_util.Partial`, as for `ModelAnchors`.
    """

    features: Callable[..., jax.Array]
    """From parameters (and model state, if any) to `[N, D]`, for the `N` positions."""
    readout: Callable[[jax.Array], jax.Array]
    """From `[n, D]` to logits `[n, V]`. It must not depend on the trained parameters."""
    labels: jax.Array
    """`[N]`: the token expected at each position. Negative to skip."""
    places: jax.Array | None = None
    """`[N, 2]`: each position's anchor and its place there, for explanations."""

    def __post_init__(self) -> None:
        self._hold_as_pytrees("features", "readout")

    def remember(self, variables: Variables) -> jax.Array:
        return self.features(*variables)

    def look(
        self, old: Variables, old_memory: jax.Array, new: Variables, new_memory: jax.Array
    ) -> Sight:
        labels = whole(self.labels)
        if new_memory.shape[:1] != labels.shape:
            raise InputError(
                f"features {list(new_memory.shape)} need one row for each of the labels "
                f"{list(labels.shape)}"
            )

        def at(rows: jax.Array) -> Sight:
            both = (self.readout(whole(x)[rows]) for x in (old_memory, new_memory))
            return compare_logits(*(_checked_logits(logits, labels[rows]) for logits in both))

        return _in_chunks(at, len(labels), _READOUT_POSITIONS)

    def place(self, position: int) -> str:
        if self.places is None:
            return f"anchor position {position}"
        return "anchor {}, position {}".format(*np.asarray(self.places)[position])


AnyAnchors = Anchors | ModelAnchors


def check_shapes(anchors: AnyAnchors) -> None:
    shape = jnp.shape(anchors.labels)
    if not shape or 0 in shape:
        raise InputError("the anchors have no labels")
    for name in ("labels", "protected", "probes", "goals"):
        if (marks := getattr(anchors, name)) is None:
            continue
        kind = jnp.bool_ if name == "protected" else jnp.integer
        if marks.shape != shape or not jnp.issubdtype(marks.dtype, kind):
            raise InputError(
                f"the anchors' {name} must be {kind.__name__}{list(shape)}, "
                f"not {marks.dtype}{list(marks.shape)}"
            )


def check_values(anchors: AnyAnchors, start: Sight) -> None:
    """Report mistakes at setup. Under `jit` the first check refuses for them instead."""
    if isinstance(start.candidate, jax.core.Tracer):
        return
    labels, predicted = np.ravel(anchors.labels), np.asarray(start.candidate)
    protected = np.zeros(len(labels), bool) if anchors.protected is None else anchors.protected
    protected = np.ravel(protected)
    if (labels < 0).all():
        raise InputError("every one of the anchors' labels is negative, so nothing is guarded")
    answers = [np.ravel(a) for a in (labels, anchors.probes, anchors.goals) if a is not None]
    highest = np.max(answers, 0)
    faults = {
        f"expects a token beyond the {start.vocabulary} logits": highest >= start.vocabulary,
        "is protected but has no label": protected & (labels < 0),
        "has NaN or infinite logits before training": (highest >= 0) & (predicted < 0),
    }
    for fault, where in faults.items():
        if where.any():
            raise InputError(f"{anchors.place(int(where.argmax()))} {fault}")
    if (missed := protected & (predicted != labels)).any():
        warnings.warn(
            f"the starting model misses {missed.sum()} protected labels, which therefore protect "
            f"nothing; the first is at {anchors.place(int(missed.argmax()))}",
            stacklevel=4,
        )
