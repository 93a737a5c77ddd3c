"""The JSON schema that a skill's answers share. It holds keys and types, and no value."""

import json
from collections import defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from cmfjax._io.files import Json
from cmfjax.data.answers import Answer

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_MOST_KEYS, _MOST_DEPTH = 100, 16
# If more than this share of objects bring a key of their own, the keys are data.
_MOST_NEW_KEYS = 0.2
_LEAST_JSON, _LEAST_TO_REQUIRE = 0.9, 5


def learn(answers: Sequence[Answer]) -> Json | None:
    """None unless the answers call tools or are JSON.

    `calls` has each tool's arguments, and `json` the other answers. `text` says that some were
    neither, which then stays possible.
    """
    calls = defaultdict(list)
    for call in (call for answer in answers for call in answer.tool_calls):
        calls[call.name].append(json.loads(call.arguments))
    if any(answer.tool_calls and answer.text.strip() for answer in answers):
        return None
    texts = [answer.text.strip() for answer in answers if not answer.tool_calls]
    values = [value for value in map(_container, texts) if value is not None]
    if not calls and (not values or len(values) < _LEAST_JSON * len(texts)):
        return None
    return {
        "json": schema_of(values) if values else None,
        "calls": {name: schema_of(own) for name, own in sorted(calls.items())},
        "most_calls": max(len(answer.tool_calls) for answer in answers),
        "text": any(not text.startswith(("{", "[")) for text in texts),
    }


def _container(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def schema_of(values: Sequence[Any], depth: int = 0) -> Json:
    """Lengths are those of the longest value seen. `{}` stands for anything."""
    by_type = defaultdict(list)
    for value in values if depth < _MOST_DEPTH else ():
        by_type[type(value)].append(value)
    if float in by_type:
        by_type.pop(int, None)
    options = [
        _of_one_type(by_type[kind], depth + 1) for kind in (dict, list, *_TYPES) if kind in by_type
    ]
    return {"anyOf": options} if len(options) > 1 else next(iter(options), {})


def _of_one_type(values: Sequence[Any], depth: int) -> Json:
    if isinstance(values[0], dict):
        return _of_objects(values, depth)
    if isinstance(values[0], list):
        items = schema_of([item for value in values for item in value], depth)
        return {"type": "array", "items": items, "longest": max(map(len, values))}
    lengths = {"longest": max(map(len, values))} if isinstance(values[0], str) else {}
    return {"type": _TYPES[type(values[0])]} | lengths


def _of_objects(objects: Sequence[Json], depth: int) -> Json:
    by_key, longest = defaultdict(list), max(map(len, objects))
    for key, value in (pair for own in objects for pair in own.items()):
        by_key[key].append(value)
    once = sum(any(len(by_key[key]) == 1 for key in own) for own in objects)
    if len(by_key) > _MOST_KEYS or once > _MOST_NEW_KEYS * len(objects):
        every = schema_of([value for own in by_key.values() for value in own], depth)
        return {"type": "object", "additionalProperties": every, "longest": longest}
    order = _order(objects)
    properties = {key: schema_of(by_key[key], depth) for key in order or by_key}
    always = [key for key in properties if len(by_key[key]) == len(objects) >= _LEAST_TO_REQUIRE]
    return {"type": "object", "properties": properties, "required": always, "order": order}


def _order(objects: Sequence[Json]) -> list[str] | None:
    """The one order in which all of them have their keys, if there is one."""
    before: dict[str, dict[str, None]] = {key: {} for own in objects for key in own}
    for first, second in (pair for own in objects for pair in pairwise(own)):
        before[second][first] = None
    try:
        order = [*TopologicalSorter(before).static_order()]
    except CycleError:
        return None
    # Two keys that never met could come either way round.
    return order if all(a in before[b] for a, b in pairwise(order)) else None
