"""How a result is merged into the context."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from cmfjax._io.files import Json
from cmfjax.replay.values.frozen import FrozenDict, frozen

_NUMERIC: dict[str, Callable[[float, float], float]] = {"sum": operator.add, "max": max, "min": min}
REDUCERS = ("lww", "append", *_NUMERIC)


def writes(node: str, result: Any) -> Json:
    """The top-level keys that a result sets."""
    if isinstance(result, dict):
        return result
    return {} if result is None else {node: result}


def merge(context: Json, written: Json, reducers: Mapping[str, str]) -> Json:
    """Both are frozen below their top level."""
    merged = context | written
    for key in reducers.keys() & written.keys():
        merged[key] = frozen(_reduce(reducers[key], context.get(key), written[key]))
    return FrozenDict(merged)


def _reduce(name: str, old: Any, new: Any) -> Any:
    if name == "append":
        return (old if isinstance(old, list) else []) + (new if isinstance(new, list) else [new])
    if name == "lww" or type(new) not in (int, float):
        return new
    try:
        value = _NUMERIC[name](float(old), float(new)) if type(old) in (int, float) else float(new)
    except OverflowError:
        return None
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
