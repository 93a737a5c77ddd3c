"""Keeping users' text from forging a turn."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cmfjax.data.conversations import Conversation
from cmfjax.data.messages import AnyMessage, Message, ToolCall, detailed, json_text
from cmfjax.errors import UnsupportedError
from cmfjax.model.chat.vocabulary import BREAK, Vocabulary, any_of

# A template that trims text removes the white space at the ends of a slot.
_SLOT, _SLOTS = "\x1f\ue000{}\ue001\x1f", re.compile("(\x1f?\ue000[0-9]+\ue001\x1f?)")


@dataclass(frozen=True)
class Markers:
    """The tokens that begin and end turns."""

    texts: frozenset[str]

    def escaped(self, render: Callable[[Callable[[str], str]], str]) -> str:
        """The text of `render`, which passes each of the user's strings through its argument.

        A template may join two strings, or cut the middle out of one, and so make a marker of
        halves. If it does, every character that could begin a marker is escaped.
        """
        text, safest = render(self._break_markers), render(self._break_starts)
        forged = text != safest and self._whole.findall(text) != self._whole.findall(safest)
        return safest if forged else text

    def _break_markers(self, text: str) -> str:
        return self._inside.sub(lambda start: start[0] + BREAK, text)

    def _break_starts(self, text: str) -> str:
        return self._starts.sub(lambda start: start[0] + BREAK, text)

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return any_of(self.texts)

    @cached_property
    def _inside(self) -> re.Pattern[str]:
        return re.compile(f"(?={self._whole.pattern}).", re.DOTALL)

    @cached_property
    def _starts(self) -> re.Pattern[str]:
        return any_of({text[0] for text in self.texts if not text[0].isalnum()})


def map_message(change: Callable[[str], str], message: AnyMessage) -> AnyMessage:
    whole = detailed(message)
    calls = (
        ToolCall(change(call.name), _in_json(change, call.arguments), change(call.id))
        for call in whole.tool_calls
    )
    texts = {n: change(getattr(whole, n)) for n in ("content", "thinking", "tool_call_id", "name")}
    return whole._replace(tool_calls=tuple(calls), **texts)


def map_texts(change: Callable[[str], str], request: Conversation) -> Conversation:
    """`request` with `change` applied to every string that a user can set."""
    return replace(
        request,
        earlier=tuple(map_message(change, message) for message in request.earlier),
        text=change(request.text),
        later=tuple(map_message(change, message) for message in request.later),
        tools=tuple(_in_json(change, tool) for tool in request.tools),
        template_arguments=_in_json(change, request.template_arguments),
    )


def _in_json(change: Callable[[str], str], text: str) -> str:
    def changed(value: object) -> object:
        if isinstance(value, dict):
            return {change(key): changed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(changed, value)]
        return change(value) if isinstance(value, str) else value

    return json_text(changed(json.loads(text)))


def encode_apart(
    vocabulary: Vocabulary,
    render: Callable[[Sequence[Message]], str],
    messages: Sequence[AnyMessage],
) -> list[int]:
    """The classic way: each message is encoded alone, with no added token recognised in it."""
    slots = [Message(m.role, _SLOT.format(number)) for number, m in enumerate(messages)]
    pieces = _SLOTS.split(render(slots))
    if [slot.strip() for slot in pieces[1::2]] != [slot.content.strip() for slot in slots]:
        raise UnsupportedError("the model's chat template drops or repeats a message")
    ids = vocabulary.encode(pieces[0])
    for slot, after, message in zip(pieces[1::2], pieces[2::2], messages, strict=True):
        text = message.content if slot[0].isspace() else message.content.lstrip()
        ids += vocabulary.encode_plain(text if slot[-1].isspace() else text.rstrip())
        ids += vocabulary.encode(after)
    return ids
