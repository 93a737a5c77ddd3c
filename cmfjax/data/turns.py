"""Lists of messages as data sets hold them, which is more loosely than the API does."""

import json
from collections.abc import Sequence
from typing import Any

from cmfjax._io.files import Json
from cmfjax.data.answers import Answer
from cmfjax.data.conversations import (
    Conversation,
    as_conversation,
    from_messages,
)
from cmfjax.data.messages import detailed, json_text, parse_messages
from cmfjax.data.rows import Row
from cmfjax.data.values import check_text, trimmed, with_numbers
from cmfjax.errors import InputError

_SHAREGPT_ROLES = {"observation": "tool", "model": "assistant", "chatgpt": "assistant"}


def is_messages(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        says = {"content", "tool_calls", "function_call"} & item.keys()
        return bool("role" in item and says) or (
            "value" in item
            and item.get("from") in ("system", "human", "gpt", "function_call", *_SHAREGPT_ROLES)
        )

    return isinstance(value, list) and any(map(is_message, value))


def listed_messages(value: Any, name: str) -> list[Json]:
    value = from_cell(value)
    if not isinstance(value, list) or not value:
        raise InputError(f'"{name}" must be a list of one or more messages')
    for number, message in enumerate(value, 1):
        if not isinstance(message, dict):
            raise InputError(f'message {number} must be an object with "role" and "content"')
    return [*map(_in_openai_form, value)]


def _in_openai_form(message: Json) -> Json:
    role, content = role_of(message), message.get("content", message.get("value"))
    if role == "function_call":
        return message | said("assistant", "") | {"tool_calls": listed_calls(content)}
    if role in ("assistant", "gpt") and isinstance(content, dict):
        return message | {"content": json_text(with_numbers(content))}
    return message | ({"role": _SHAREGPT_ROLES[role]} if role in _SHAREGPT_ROLES else {})


def listed_calls(value: Any) -> list[Any]:
    calls = from_cell(value)
    if not isinstance(calls, dict | list):
        example = '{"name": "...", "arguments": {}}'
        raise InputError(f"a tool call must be JSON such as {example}, not {value!r:.80}")
    return calls if isinstance(calls, list) else [calls]


def from_cell(value: Any) -> Any:
    """A table holds lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def said(role: str, content: Any) -> Json:
    return {"role": role, "content": content}


def role_of(message: Any) -> str:
    return str(message.get("role", message.get("from"))).lower() if type(message) is dict else ""


def request_and_reply(written: list[Json]) -> tuple[Conversation, str]:
    """The request, and the reply to it if there is one."""
    # A message's own text may be a bare number, which stays as it was written.
    messages = parse_messages(
        {k: v if isinstance(v, str) else with_numbers(v) for k, v in message.items()}
        for message in written
    )
    wholes = [*map(detailed, messages)]
    for whole in wholes:
        calls = (text for call in whole.tool_calls for text in call)
        check_text("".join([whole.content, whole.thinking, *calls]), "messages")
    last, reply = wholes[-1], ""
    if last.role == "assistant":
        messages.pop()
        reply = Answer(trimmed(last.content), last.thinking.strip(), last.tool_calls).written()
    if (request := from_messages(messages)) is None:
        raise InputError("the last message, or reply, follows no user's")
    if not request.text.strip():
        raise InputError('no "prompt": the last message of the user is empty')
    return request, trimmed(reply)


def untaught_replies(rows: Sequence[Row]) -> int:
    """How many of the assistant's messages inside `rows` are no row's own reply."""
    chats = [tuple(as_conversation(row.request).messages) for row in rows]
    answered = {chat[:n] for chat in chats for n, m in enumerate(chat) if m.role == "assistant"}
    return len(answered - {*chats})
