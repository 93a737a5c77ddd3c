"""A request with more than one message: a system prompt, earlier turns, or both."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from cmfjax.errors import InputError

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Conversation:
    """The user's latest message, `text`, and all that came before it."""

    earlier: tuple[Message, ...]
    text: str

    @classmethod
    def of(cls, messages: Iterable[Mapping[str, object]]) -> "Conversation":
        """From `{"role", "content"}` objects, of which the last is the user's."""
        parsed = parse_messages(messages)
        if not parsed or parsed[-1].role != "user":
            raise InputError("a conversation must end with a user's message")
        return cls(tuple(parsed[:-1]), parsed[-1].content)

    @property
    def messages(self) -> tuple[Message, ...]:
        return (*self.earlier, Message("user", self.text))


Request: TypeAlias = str | Conversation
"""A string is one user message."""


def parse_messages(messages: Iterable[object]) -> list[Message]:
    parsed = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping):
            raise InputError(f'message {number} must be an object with "role" and "content"')
        role, content = _ROLES.get(str(message.get("role")).lower()), message.get("content")
        if role is None:
            raise InputError(
                f"message {number} has the role {message.get('role')!r:.40}; "
                "only system, user and assistant are supported"
            )
        if role == "system" and number > 1:
            raise InputError(f"message {number} is a system prompt, which must come first")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) or message.get("tool_calls"):
            raise InputError(f"message {number} must hold text and nothing else")
        parsed.append(Message(role, content))
    return parsed


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def last_text(request: Request) -> str:
    return request if isinstance(request, str) else request.text


def earlier_messages(request: Request) -> tuple[Message, ...]:
    return () if isinstance(request, str) else request.earlier


def with_text(request: Request, text: str) -> Request:
    return text if isinstance(request, str) else replace(request, text=text)


def with_system(request: Request, system: str | None) -> Request:
    """`request` under the system prompt `system`, unless it has its own."""
    earlier = earlier_messages(request)
    if not system or (earlier and earlier[0].role == "system"):
        return request
    return Conversation((Message("system", system), *earlier), last_text(request))


def features(requests: Iterable[Request]) -> set[str]:
    """Which of `system` and `turns` these requests use."""
    roles = {message.role for request in requests for message in earlier_messages(request)}
    return {"system" if role == "system" else "turns" for role in roles}
