"""The form that a skill's answers share. It holds keys, types and fixed words, and no value."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from cmfjax._io.files import Json
from cmfjax.data.answers import Answer
from cmfjax.data.conversations import Conversation
from cmfjax.data.responses import json_container

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_MOST_KEYS, _MOST_DEPTH = 100, 16
# If more than this share of objects bring a key of their own, the keys are data.
_MOST_NEW_KEYS = 0.2
_LEAST_JSON, _LEAST_TO_REQUIRE = 0.9, 5
_LEAST_COPIED, _LEAST_COPYING, _MOST_FIXED = 12, 100, 40
LETTERS = "A-Za-zÀ-ÖØ-öø-ÿ"
"""Other scripts may put no space between words, so their letters stand alone."""
_WORD = re.compile(f"[{LETTERS}0-9]+")
_PIECE = re.compile(rf"[{LETTERS}]+|\d+|.", re.DOTALL)


def learn(answers: Sequence[Answer], requests: Sequence[Conversation]) -> Json | None:
    """None unless the answers call tools, are JSON, or copy their requests' words.

    `calls` has each tool's arguments, and `json` the other answers. `text` says that some were
    neither, which then stays possible. `preface` is the length of the longest text before a call.
    """
    calls = defaultdict(list)
    for answer, request in zip(answers, requests, strict=True):
        for call in answer.tool_calls:
            calls[call.name].append(_marked(json.loads(call.arguments), request))
    texts = [answer.text.strip() for answer in answers if not answer.tool_calls]
    parsed = zip((json_container(answer.text) for answer in answers), requests, strict=True)
    values = [_marked(value, request) for value, request in parsed if value is not None]
    if not calls and (not values or len(values) < _LEAST_JSON * len(texts)):
        words = _fixed_words(texts, requests)
        return None if words is None else {"json": None, "calls": {}, "text": False, "words": words}
    return {
        "json": schema_of(values) if values else None,
        "calls": {name: schema_of(own) for name, own in sorted(calls.items())},
        "most_calls": max(len(answer.tool_calls) for answer in answers),
        "preface": max((len(a.text.strip()) for a in answers if a.tool_calls), default=0),
        "text": any(not text.startswith(("{", "[")) for text in texts),
    }


def words_of(request: Conversation) -> set[str]:
    """Those that an answer may copy, in the usual cases."""
    words = {word for message in request.messages for word in _WORD.findall(message.content)}
    return {case(word) for word in words for case in (str, str.lower, str.upper, str.capitalize)}


def _fixed_words(texts: Sequence[str], requests: Sequence[Conversation]) -> list[str] | None:
    """The few that answers have besides their requests', such as `place` in `place=Oslo`.

    None if any other word is rare, since a new request might then need one that no example has.
    """
    pairs = [({*_WORD.findall(t)}, words_of(r)) for t, r in zip(texts, requests, strict=True)]
    fixed = Counter(word for own, given in pairs for word in own - given)
    copying = sum(bool(own - fixed.keys()) for own, _ in pairs)
    # A word of nearly every answer is fixed, even if the examples' requests all have it too.
    # Digits that the requests share are a value, such as a dialling code, and are never stored.
    usual = Counter(word for own, _ in pairs for word in own if word.isalpha())
    fixed.update({word: count for word, count in usual.items() if count > len(texts) / 2})
    is_closed = (
        len(fixed) <= _MOST_FIXED and min(fixed.values(), default=len(texts)) >= _LEAST_COPIED
    )
    return sorted(fixed) if is_closed and copying >= max(len(texts) / 2, _LEAST_COPYING) else None


class _Copied(str):
    """A value that stands in its request."""


def sources(request: Conversation) -> list[list[str]]:
    """What a value may be copied from, in pieces: each message as it is, and in lower case."""
    texts = (text for m in request.messages for text in (m.content, m.content.lower()))
    return [_PIECE.findall(text) for text in dict.fromkeys(texts) if text]


def _marked(value: Any, request: Conversation) -> Any:
    texts = ["\0".join(["", *pieces, ""]) for pieces in sources(request)]

    def mark(part: Any, depth: int) -> Any:
        if isinstance(part, str):
            pieces = "\0".join(["", *_PIECE.findall(part), ""])
            is_copied = part == part.strip(" ") and any(pieces in text for text in texts)
            return _Copied(part) if is_copied else part
        if depth < _MOST_DEPTH and isinstance(part, dict):
            return {key: mark(item, depth + 1) for key, item in part.items()}
        if depth < _MOST_DEPTH and isinstance(part, list):
            return [mark(item, depth + 1) for item in part]
        return part

    return mark(value, 0)


def schema_of(values: Sequence[Any], depth: int = 0) -> Json:
    """Lengths are those of the longest value seen. `{}` stands for anything."""
    by_type = defaultdict(list)
    for value in values if depth < _MOST_DEPTH else ():
        by_type[str if isinstance(value, str) else type(value)].append(value)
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
    if not isinstance(values[0], str):
        return {"type": _TYPES[type(values[0])]}
    copied = len(values) >= _LEAST_COPIED and all(isinstance(v, _Copied) for v in values)
    return {"type": "string", "longest": max(map(len, values)), "copied": copied}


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
