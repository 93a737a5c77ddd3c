"""The part of JSON Schema that areev checks in the arguments that a model gives a strict tool."""

import operator
import re
from collections.abc import Iterator
from typing import Any

from cmfjax._io.files import Json
from cmfjax.replay.values.comparison import first_difference

_MAX_DEPTH = 16
_TYPES: dict[str, Any] = {
    "object": dict,
    "array": list,
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "null": type(None),
}
_BOUNDS = {
    "minimum": operator.lt,
    "maximum": operator.gt,
    "exclusiveMinimum": operator.le,
    "exclusiveMaximum": operator.ge,
    "multipleOf": lambda value, step: step > 0 and abs(value / step - round(value / step)) > 1e-9,
}
_UNCHECKED = {
    "$ref", "allOf", "anyOf", "oneOf", "not", "if", "contains", "prefixItems", "patternProperties",
    "propertyNames", "dependentRequired", "dependentSchemas", "uniqueItems",
}  # fmt: skip


def violation(value: Any, schema: Any) -> str | None:
    """The first fault's kind, which the model is told: `type`, `required`, `size` or `shape`."""
    return next(_faults(value, schema, 0), None)


def _is_a(value: Any, name: str) -> bool:
    if isinstance(value, bool) and name in ("integer", "number"):
        return False
    return isinstance(value, _TYPES.get(name, object))


def _keyword(schema: Json, name: str, kind: str) -> Any:
    """A keyword of the wrong type counts as absent."""
    return schema.get(name) if _is_a(schema.get(name), kind) else None


def _faults(value: Any, schema: Any, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        yield "shape"
    if not isinstance(schema, dict):
        return
    named = _keyword(schema, "type", "array") or [schema.get("type")]
    types = [name for name in named if isinstance(name, str)]
    if types and not any(_is_a(value, name) for name in types):
        yield "type"
    for allowed in ([schema.get("const", value)], _keyword(schema, "enum", "array")):
        if allowed is not None and all(first_difference(one, value) for one in allowed):
            yield "type"
    if isinstance(value, dict):
        yield from _object_faults(value, schema, depth)
    elif isinstance(value, list):
        yield from _size_faults(value, schema, "Items")
        for item in value if _keyword(schema, "items", "object") is not None else ():
            yield from _faults(item, schema["items"], depth + 1)
    elif isinstance(value, str):
        yield from _size_faults(value, schema, "Length")
        if not _matches(_keyword(schema, "pattern", "string") or "", value):
            yield "shape"
    elif _is_a(value, "number"):
        for name, breaks in _BOUNDS.items():
            if (bound := _keyword(schema, name, "number")) is not None and breaks(value, bound):
                yield "size"


def _object_faults(value: Json, schema: Json, depth: int) -> Iterator[str]:
    required = _keyword(schema, "required", "array") or []
    if any(isinstance(key, str) and key not in value for key in required):
        yield "required"
    yield from _size_faults(value, schema, "Properties")
    known, others = (
        _keyword(schema, "properties", "object") or {},
        schema.get("additionalProperties"),
    )
    for key in sorted(value):
        if key not in known and others is False:
            yield "shape"
        elif key in known or isinstance(others, dict):
            yield from _faults(value[key], known.get(key, others), depth + 1)


def _size_faults(value: Any, schema: Json, noun: str) -> Iterator[str]:
    least, most = (_keyword(schema, f"{end}{noun}", "integer") for end in ("min", "max"))
    if len(value) < (least or 0) or (most is not None and len(value) > most >= 0):
        yield "size"


def _matches(pattern: str, text: str) -> bool:
    try:
        return re.search(pattern, text) is not None
    except re.error:
        return False


def unchecked_keywords(schema: Any) -> set[str]:
    """Those that restrict a value, and that `violation` would pass over."""
    if not isinstance(schema, dict):
        return set()
    inner = [*(_keyword(schema, "properties", "object") or {}).values(), schema.get("items")]
    own = schema.keys() & _UNCHECKED
    return own.union(*map(unchecked_keywords, [*inner, schema.get("additionalProperties")]))
