"""A request that is more than one message: a system prompt, earlier turns, or tools."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from cmfjax._io.files import Json
from cmfjax.data.messages import (
    AnyMessage,
    Message,
    detailed,
    json_text,
    parse_messages,
    parse_tools,
)
from cmfjax.errors import InputError


@dataclass(frozen=True)
class Conversation:
    """The user's latest message, `text`, and all that comes with it."""

    earlier: tuple[AnyMessage, ...]
    text: str
    later: tuple[AnyMessage, ...] = ()
    """The tool calls made since `text`, and their results."""
    tools: tuple[str, ...] = ()
    """The definition of each tool on offer, as JSON text."""
    template_arguments: str = "{}"
    """Variables for the chat template, such as `enable_thinking`, as JSON text."""

    @classmethod
    def of(
        cls,
        messages: Iterable[Mapping[str, object]],
        tools: Sequence[Mapping[str, object]] | None = None,
        template_arguments: Mapping[str, object] | None = None,
    ) -> "Conversation":
        """From OpenAI's `messages` and `tools`. The last message is the user's or a tool's."""
        request = from_messages(parse_messages(messages))
        if request is None:
            raise InputError("a conversation must end with a user's message or a tool's result")
        request = replace(request, tools=parse_tools(tools))
        return as_conversation(with_arguments(request, template_arguments))

    @property
    def messages(self) -> tuple[AnyMessage, ...]:
        return (*self.earlier, Message("user", self.text), *self.later)

    @property
    def system(self) -> str | None:
        first = self.messages[0]
        return first.content if first.role == "system" else None

    @property
    def turns(self) -> tuple[AnyMessage, ...]:
        """The earlier messages, without the system prompt."""
        return self.earlier[self.system is not None :]

    @property
    def arguments(self) -> Json:
        return json.loads(self.template_arguments)


Request: TypeAlias = str | Conversation
"""A string is one user message."""


def from_messages(messages: Sequence[AnyMessage]) -> Conversation | None:
    """None unless the messages await a reply."""
    asked = [index for index, message in enumerate(messages) if message.role == "user"]
    if not asked or messages[-1].role not in ("user", "tool"):
        return None
    last = asked[-1]
    return Conversation(tuple(messages[:last]), messages[last].content, tuple(messages[last + 1 :]))


def as_conversation(request: Request) -> Conversation:
    return Conversation((), request) if isinstance(request, str) else request


def last_text(request: Request) -> str:
    return as_conversation(request).text


def earlier_messages(request: Request) -> tuple[AnyMessage, ...]:
    return as_conversation(request).earlier


def user_turns(request: Request) -> list[str]:
    """The user's earlier messages, oldest first."""
    return [message.content for message in earlier_messages(request) if message.role == "user"]


def context(request: Request) -> tuple[object, ...]:
    """All of a request but the user's latest message. It is hashable, and JSON can hold it."""
    whole = as_conversation(request)
    more = (whole.later, whole.tools, whole.template_arguments)
    return whole.earlier if more == ((), (), "{}") else (*whole.earlier, more)


def with_text(request: Request, text: str) -> Request:
    return text if isinstance(request, str) else replace(request, text=text)


def with_system(request: Request, system: str | None) -> Request:
    """`request` under the system prompt `system`, unless it has its own."""
    whole = as_conversation(request)
    if not system or whole.system is not None:
        return request
    return replace(whole, earlier=(Message("system", system), *whole.earlier))


def with_arguments(request: Request, arguments: Mapping[str, object] | None) -> Request:
    """`request` with these template arguments, except those that it sets itself."""
    if not arguments:
        return request
    if not isinstance(arguments, Mapping):
        raise InputError('template arguments must be an object such as {"enable_thinking": false}')
    for name in sorted({"messages", "tools", "add_generation_prompt"} & arguments.keys()):
        raise InputError(f"{name} cannot be a template argument; it comes from the request")
    whole = as_conversation(request)
    merged = dict(sorted({**arguments, **whole.arguments}.items()))
    return replace(whole, template_arguments=json_text(merged))


def features(requests: Iterable[Request]) -> set[str]:
    """Which of `system`, `turns`, `tools` and `results` these requests use."""
    used = set()
    for whole in map(as_conversation, requests):
        parts = {
            "system": whole.system is not None,
            "turns": whole.turns,
            "tools": whole.tools,
            "results": whole.later,
        }
        used |= {name for name, present in parts.items() if present}
    return used


def has_tool_turns(request: Request) -> bool:
    messages = map(detailed, as_conversation(request).messages)
    return any(message.role == "tool" or message.tool_calls for message in messages)
