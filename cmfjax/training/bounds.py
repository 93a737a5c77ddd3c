"""The limits that the guard enforces."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import jax

from cmfjax.errors import InputError
from cmfjax.training.thresholds import U64_MAX, Rule

_ALLOWED = {
    "retention": (lambda x: -1 <= x <= 0, "in [-1, 0]"),
    "drift": (lambda x: x > 0, "above 0"),
    "utility": (lambda x: -1 <= x <= 0, "in [-1, 0]"),
    "spike": (lambda x: x > 1, "above 1"),
    "memory": (lambda x: 1 <= x <= U64_MAX, "from 1 to 2^64 - 1"),
    "work": (lambda x: 1 <= x <= U64_MAX, "from 1 to 2^64 - 1"),
}


@dataclass(frozen=True)
class Bounds:
    """Inclusive limits on what the canaries measure.

    Python numbers are compiled in. The first four may be arrays instead, which are leaves of this
    pytree, so that `vmap` can give each run its own.
    """

    retention: float = -0.2
    """Least change, against the starting model, in the share of anchor labels predicted."""
    drift: float = 15.0
    """Largest change in any log-probability, in nats, against the last accepted state."""
    utility: float = -0.05
    """Least change, against the starting model, in the share of probes answered."""
    spike: float = math.inf
    """Largest ratio of a gradient's norm to the recent peak. Adam hides a huge gradient from the
    canaries: the step stays small, but the second moment swells and learning stalls."""
    memory: int = U64_MAX
    """Most bytes in the guard's state and anchors."""
    work: int = U64_MAX
    """Most units of work in one check."""

    def __post_init__(self) -> None:
        for name, (allowed, words) in _ALLOWED.items():
            value = getattr(self, name)
            if name in ("memory", "work") and not is_number(value):
                raise InputError(f"the {name} bound must be a Python number")
            if isinstance(value, jax.core.Tracer):
                continue
            values = [value] if is_number(value) else value.ravel().tolist()
            if not all(map(allowed, values)):
                raise InputError(f"{self} needs {name} {words}")


def _flatten(bounds: Bounds) -> tuple[list[Any], tuple[Any, ...]]:
    values = {name: getattr(bounds, name) for name in _ALLOWED}
    # A tree of axis numbers, as `vmap` takes, must keep its leaves where the arrays were.
    leaves = vars(bounds).get("_leaves") or tuple(n for n in values if not is_number(values[n]))
    children = [(jax.tree_util.GetAttrKey(name), values.pop(name)) for name in leaves]
    return children, (leaves, tuple(values.items()))


def _unflatten(structure: tuple[Any, ...], children: Any) -> Bounds:
    leaves, fixed = structure
    held = dict(fixed) | dict(zip(leaves, children, strict=True))
    bounds = object.__new__(Bounds)  # JAX also rebuilds a tree around leaves that are no bounds
    vars(bounds).update(held | {"_leaves": leaves} if leaves else held)
    return bounds


jax.tree_util.register_pytree_with_keys(Bounds, _flatten, _unflatten)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def rules_of(bounds: Bounds) -> list[Rule]:
    # The resource canary has no upper bound, so that a refusal names the limit that was passed.
    edges = [(bounds.utility, 1), (bounds.retention, 1), (0, bounds.drift), (0, 0), (0, math.inf)]
    return [Rule(lower, upper, bounds.memory, bounds.work) for lower, upper in edges]
