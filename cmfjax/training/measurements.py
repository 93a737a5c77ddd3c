"""Canaries for any model: a named number, read from the parameters, that must stay in bounds."""

import math
from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike
from optax.tree_utils import tree_where

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax._numeric.shapes import expect_shape
from cmfjax.errors import InputError
from cmfjax.training.anchors import Variables
from cmfjax.training.candidate import as_arrays
from cmfjax.training.metrics import Availability, Finding, Reason, first_reason

Against: TypeAlias = Literal["start", "accepted", "best"]


@pytree
class Measurement:
    """A number that must stay within `lower` and `upper`, inclusive. NaN never does.

    The number is what `read` gives or, with `compare`, how that differs from a baseline. The
    bounds are leaves, so `vmap` can give each run its own.
    """

    read: Callable[..., Any]
    """`read(params)`, or `read(params, model_state)`. Bind arrays with `jax.tree_util.Partial`."""
    lower: Any = -math.inf
    upper: Any = math.inf
    compare: Callable[[Any, Any], jax.Array] | None = field(default=None, metadata=STATIC)
    """`compare(baseline, reading)`. The readings may then be any pytrees of arrays."""
    against: Against = field(default="start", metadata=STATIC)
    """Which state gives the baseline: the first, the last accepted, or the best, which is the last
    accepted one that compared below 0."""

    def __post_init__(self) -> None:
        if self.against not in get_args(Against):
            raise InputError(f"against must be start, accepted or best, not {self.against!r}")
        edges = self.lower, self.upper
        if all(isinstance(edge, int | float) for edge in edges) and not self.lower <= self.upper:
            raise InputError(f"no value lies between the bounds {self.lower} and {self.upper}")
        # JAX also rebuilds this tree around axis numbers, which are left as they are.
        if callable(self.read) and not isinstance(self.read, Partial):
            object.__setattr__(self, "read", Partial(self.read))


def baseline_of(name: str, own: Measurement, variables: Variables) -> Any:
    """What later readings are compared with. Outside `jit`, a start that fails is an error."""
    reading = as_arrays(own.read(*variables))
    value = _value(name, own, reading, reading)
    if not isinstance(value, jax.core.Tracer) and not jnp.isfinite(value):
        raise InputError(f"the measurement {name!r} is {value} before training")
    return reading if own.compare else None


def _value(name: str, own: Measurement, baseline: Any, reading: Any) -> jax.Array:
    value = reading if own.compare is None else own.compare(baseline, reading)
    expect_shape(f"the measurement {name!r}", value, (), meaning="one number")
    return jnp.asarray(value, jnp.float32)


def measure(
    name: str, own: Measurement, baseline: Any, variables: Variables
) -> tuple[Finding, Any]:
    """The finding, and the baseline to keep if the state is accepted."""
    reading = as_arrays(own.read(*variables))
    value = _value(name, own, baseline, reading)
    lower, upper = (jnp.asarray(edge, jnp.float32) for edge in (own.lower, own.upper))
    for edge in (lower, upper):
        expect_shape(f"a bound of {name!r}", edge, (), meaning="use vmap for several runs")
    finite = jnp.isfinite(value)
    finding = replace(
        Finding.empty(),
        reason=first_reason(
            (~finite, Reason.NON_FINITE_MEASUREMENT),
            (~((lower <= value) & (value <= upper)), Reason.OUTSIDE_BOUNDS),
        ),
        availability=jnp.where(
            finite, jnp.int32(Availability.OBTAINED), jnp.int32(Availability.INCOMPLETE)
        ),
        measurement=jnp.where(finite, value, 0),
    )
    if own.compare is None or own.against == "start":
        return finding, baseline
    return finding, tree_where((own.against == "accepted") | (value < 0), reading, baseline)


def held_out_loss(
    loss: Callable[..., jax.Array], batch: Any, *, rise: ArrayLike, against: Against = "best"
) -> Measurement:
    """Refuses a state whose `loss(params, batch)` is more than `rise` above the baseline's.

    With mutable state it is `loss(params, model_state, batch)`. Fix any noise that it draws.
    """
    return Measurement(_bound_last(loss, batch), upper=rise, compare=_rise, against=against)


def output_distance(
    apply: Callable[..., Any],
    inputs: Any,
    *,
    limit: ArrayLike,
    norm: Literal["max", "rms"] = "max",
    against: Literal["start", "accepted"] = "accepted",
) -> Measurement:
    """Refuses a state whose `apply(params, inputs)` is further than `limit` from the baseline's.

    The outputs may be any pytree. With mutable state it is `apply(params, model_state, inputs)`.
    """
    if norm not in _NORMS:
        raise InputError(f"norm must be max or rms, not {norm!r}")
    read = _bound_last(apply, inputs)
    return Measurement(read, upper=limit, compare=_NORMS[norm], against=against)


def _bound_last(function: Callable[..., Any], data: Any) -> Partial:
    return Partial(_call, function if isinstance(function, Partial) else Partial(function), data)


def _call(function: Callable[..., Any], data: Any, *variables: Any) -> Any:
    return function(*variables, data)


def _rise(old: jax.Array, new: jax.Array) -> jax.Array:
    return new - old


def _distance(reduce: Callable[[list[jax.Array]], jax.Array], old: Any, new: Any) -> jax.Array:
    def gap(a: jax.Array, b: jax.Array) -> jax.Array:
        return abs(b.astype(jnp.float32) - a.astype(jnp.float32))

    gaps = jax.tree.leaves(jax.tree.map(gap, old, new))
    # XLA's maximum may drop a NaN, and a sum never does.
    total = sum(x.sum() for x in gaps)
    return jnp.where(jnp.isfinite(total), reduce(gaps), total)


def _largest(gaps: list[jax.Array]) -> jax.Array:
    return jnp.stack([x.max() for x in gaps]).max()


def _root_mean_square(gaps: list[jax.Array]) -> jax.Array:
    return jnp.sqrt(sum(jnp.square(x).sum() for x in gaps) / sum(x.size for x in gaps))


_NORMS = {"max": partial(_distance, _largest), "rms": partial(_distance, _root_mean_square)}
