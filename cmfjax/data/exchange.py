"""Requests and replies in OpenAI's shapes, as other servers, logs and sidecars hold them."""

import json
from dataclasses import fields
from pathlib import Path

from cmfjax._io.files import Json
from cmfjax.data.answers import with_calls
from cmfjax.data.conversations import Conversation, Request, as_conversation
from cmfjax.data.messages import AnyMessage, detailed, parse_messages
from cmfjax.data.responses import without_thinking
from cmfjax.data.rows import Row


def body_of(request: Request) -> Json:
    whole = as_conversation(request)
    more = {"tools": [*map(json.loads, whole.tools)], "chat_template_kwargs": whole.arguments}
    return {"messages": [*map(_message, whole.messages)]} | _present(more)


def request_of(body: Json) -> Request:
    if (prompt := body.get("prompt")) is not None:
        return prompt if isinstance(prompt, str) else prompt[0]
    tools = None if body.get("tool_choice") == "none" else body.get("tools")
    return Conversation.of(body["messages"], tools, body.get("chat_template_kwargs"))


def response_of(message: Json) -> str:
    """An assistant's message as a row holds it, less any thinking."""
    [reply] = map(detailed, parse_messages([message | {"role": "assistant"}]))
    text = without_thinking(Row("", reply.content)).response or ""
    return with_calls(text.strip(), reply.tool_calls)


def row_to_json(row: Row) -> Json:
    own = {part.name: getattr(row, part.name) for part in fields(Row)}
    around = {} if type(row) is Row else {"request": body_of(row.request)}
    return own | {"file": Path(row.file).name} | around


def row_from_json(stored: Json) -> Row:
    row = Row(**{key: value for key, value in stored.items() if key != "request"})
    return row.asking(request_of(stored["request"])) if "request" in stored else row


def _message(message: AnyMessage) -> Json:
    whole = detailed(message)
    more = {
        "tool_calls": [call.to_json() for call in whole.tool_calls],
        "reasoning_content": whole.thinking,
        "tool_call_id": whole.tool_call_id,
        "name": whole.name,
    }
    return {"role": whole.role, "content": whole.content} | _present(more)


def _present(parts: Json) -> Json:
    return {name: value for name, value in parts.items() if value}
