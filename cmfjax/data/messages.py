"""One message of a conversation, read from OpenAI's shape and written back to it."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from cmfjax._io.files import Json
from cmfjax.errors import InputError

MOST_NESTING = 64
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "function": "tool", "ipython": "tool"},
    **{"human": "user", "gpt": "assistant"},
}


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object as text, as OpenAI's API has it."""
    id: str = ""

    def to_json(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(NamedTuple):
    role: str
    content: str


class DetailedMessage(NamedTuple):
    """A tool's result, or an assistant's message that has calls or thinking."""

    role: str
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    thinking: str = ""
    tool_call_id: str = ""
    name: str = ""


AnyMessage: TypeAlias = Message | DetailedMessage


def detailed(message: AnyMessage) -> DetailedMessage:
    return DetailedMessage(*message)


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def check_nesting(value: object, what: str) -> None:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        inner = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [item for items in inner for item in items]):
            return
    raise InputError(f"{what} is nested more than {MOST_NESTING} levels deep")


def parse_messages(messages: Iterable[object]) -> list[AnyMessage]:
    """All system messages become one, which comes first, as most templates demand."""
    parsed = []
    for number, message in enumerate(messages, 1):
        try:
            parsed.append(_parse_message(message))
        except InputError as error:
            raise InputError(f"message {number} {error}") from None
    systems = [message.content for message in parsed if message.role == "system"]
    opening: list[AnyMessage] = [Message("system", "\n\n".join(systems))] if systems else []
    return opening + _in_order_of_calls([m for m in parsed if m.role != "system"])


def _in_order_of_calls(messages: list[AnyMessage]) -> list[AnyMessage]:
    """Most templates write no ids, so only its place tells which call a result answers."""
    ordered: list[AnyMessage] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        calls = detailed(ordered[-1]).tool_calls if ordered and are_results else ()
        places = {call.id: place for place, call in enumerate(calls) if call.id}
        ordered += sorted(run, key=lambda m: places.get(detailed(m).tool_call_id, len(calls)))
    return ordered


def _parse_message(message: object) -> AnyMessage:
    if not isinstance(message, Mapping):
        raise InputError('must be an object with "role" and "content"')
    written = message.get("role", message.get("from"))
    role, content = _ROLES.get(str(written).lower()), message.get("content", message.get("value"))
    if role is None:
        raise InputError(
            f"has the role {written!r:.40}; only system, user, assistant and tool are supported"
        )
    calls = _parse_calls(message)
    if calls and role != "assistant":
        raise InputError("calls a tool, which only an assistant can")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    elif role == "tool" and isinstance(content, dict | list):
        content = json_text(content)
    content = "" if content is None and calls else content
    if not isinstance(content, str):
        raise InputError("must hold text and nothing else")
    if role == "tool":
        call_id, name = (str(message.get(key) or "") for key in ("tool_call_id", "name"))
        return DetailedMessage(role, content, tool_call_id=call_id, name=name)
    thinking = message.get("reasoning_content") or message.get("thinking") or ""
    if not isinstance(thinking, str):
        raise InputError("has thinking that is not text")
    if role == "assistant" and (calls or thinking):
        return DetailedMessage(role, content, calls, thinking)
    return Message(role, str(content))


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _parse_calls(message: Mapping[str, Any]) -> tuple[ToolCall, ...]:
    older = message.get("function_call")
    calls = message.get("tool_calls") or ([older] if older else [])
    if not isinstance(calls, list):
        raise InputError('has "tool_calls" that are not a list')
    return tuple(map(_parse_call, calls))


def _parse_call(call: object) -> ToolCall:
    function = _function(call)
    if function is None or not isinstance(call, Mapping):
        raise InputError("has a tool call with no function name")
    arguments = _decoded(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise InputError(f"calls {function['name']!r:.40} with arguments that are no JSON object")
    check_nesting(arguments, "has a call that")
    return ToolCall(function["name"], json_text(arguments), str(call.get("id") or ""))


def parse_tools(tools: object) -> tuple[str, ...]:
    """Each definition as JSON text, in OpenAI's shape. Data sets often hold the list as text."""
    tools = _decoded(tools or [])
    if not isinstance(tools, list | tuple) or not all(map(_function, tools)):
        raise InputError('"tools" must be a list of functions, each with a "name"')
    return tuple(
        json_text(tool if "function" in tool else {"type": "function", "function": tool})
        for tool in tools
    )


def parameters(tools: Iterable[str]) -> dict[str, Json]:
    """The JSON schema of each tool's arguments, by its name."""
    functions = (json.loads(tool)["function"] for tool in tools)
    schemas = {function["name"]: function.get("parameters") for function in functions}
    return {name: own if isinstance(own, dict) else {} for name, own in schemas.items()}


def signatures(tools: Iterable[str]) -> dict[str, list[str]]:
    """The names of each tool's parameters, by its own name."""
    listed = {name: schema.get("properties") for name, schema in parameters(tools).items()}
    return {name: sorted(own) if isinstance(own, dict) else [] for name, own in listed.items()}


def _function(item: object) -> Mapping[str, Any] | None:
    function = item.get("function", item) if isinstance(item, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return function if name and isinstance(name, str) else None


def _decoded(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
