"""Finding tool calls in a model's reply."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from cmfjax.data.answers import Answer
from cmfjax.data.messages import ToolCall, json_text

_Found: TypeAlias = tuple[int, int, ToolCall]
"""A call, after where it starts and ends."""
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]|```(?:json)?"
_OPENERS = re.compile(rf"(?:{_TAG}|[\s\[,])+\Z")
_CLOSERS = re.compile(rf"(?:{_TAG}|[\s\],])*")
_MAY_OPEN = re.compile(r"[<\[{`]")
_LONGEST_OPENER = 200


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


@dataclass(frozen=True)
class CallSyntax:
    """Calls such as `[TOOL_CALLS]name[ARGS]{...}`, in which only the arguments are JSON."""

    head: re.Pattern[str]
    """All up to the arguments. Its group is the name."""

    @classmethod
    def of(cls, text: str, calls: Sequence[ToolCall]) -> "CallSyntax | None":
        """From the `text` that a template wrote for these calls, or for the first of them."""
        first = calls[0]
        before, _, rest = text.partition(first.name)
        between, arguments, _ = rest.partition(first.arguments)
        if not arguments or any(_whole_objects(text)):
            return None
        tagged = re.findall(rf"(?:{_TAG})(?:(?!{_TAG}).)*\Z", before, re.DOTALL) or [before]
        lead, joint = (_loosely(part, first.id) for part in (tagged[-1], between))
        return cls(re.compile(rf"{lead}([\w.-]+){joint}"))

    def find(self, text: str) -> Iterator[_Found]:
        end = 0
        while head := self.head.search(text, end):
            arguments, end = _object_at(text, head.end())
            if arguments is not None:
                yield head.start(), end, ToolCall(head[1], json_text(arguments))


def read_calls(text: str, syntax: CallSyntax | None, names: Collection[str] | None) -> Answer:
    """The well-formed calls in `text` of tools with these `names`, or of any; and the rest."""
    found = [*syntax.find(text)] if syntax else []
    found = [f for f in found or _whole_objects(text) if names is None or f[2].name in names]
    if not found:
        return Answer(text)
    prose, position = [], 0
    for start, end, _ in found:
        prose.append(_without_openers(text[position:start]))
        position = _CLOSERS.match(text, end).end()  # type: ignore[union-attr]
    prose.append(text[position:].rstrip())
    return Answer("\n".join(filter(None, prose)), None, tuple(call for *_, call in found))


def before_any_call(text: str) -> str:
    """The part of an unfinished reply that stays text, however it goes on."""
    opener = _MAY_OPEN.search(text)
    return _without_openers(text[: opener.start()] if opener else text)


def _without_openers(text: str) -> str:
    opener = _OPENERS.search(text, max(len(text) - _LONGEST_OPENER, 0))
    return text[: opener.start()] if opener else text


def _whole_objects(text: str) -> Iterator[_Found]:
    """JSON objects with a name and arguments, in whatever wrapping."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        value, end = _object_at(text, start)
        if value is not None and isinstance(value.get("name"), str):
            arguments = value.get("arguments", value.get("parameters"))
            if isinstance(arguments, dict):
                yield start, end, ToolCall(value["name"], json_text(arguments))


def _object_at(text: str, start: int) -> tuple[dict | None, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start + 1
    return value if isinstance(value, dict) else None, end


def _loosely(text: str, call_id: str) -> str:
    """A pattern for `text` with any spacing and any id."""
    words = (re.escape(word).replace(call_id, r"\w+") for word in text.split())
    return r"\s*" + "".join(rf"{word}\s*" for word in words)
