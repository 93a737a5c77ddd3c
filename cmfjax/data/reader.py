"""The one reader of prompt and example files."""

import json
from dataclasses import replace
from typing import Any

from cmfjax.data.answers import Answer
from cmfjax.data.columns import (
    USUAL,
    Columns,
    column_name,
    find_prompt,
    find_response,
    response_names,
)
from cmfjax.data.conversations import (
    Conversation,
    Request,
    as_conversation,
    from_messages,
    last_text,
    with_arguments,
    with_system,
)
from cmfjax.data.messages import detailed, parse_messages, parse_tools
from cmfjax.data.records import read_records, with_numbers
from cmfjax.data.rows import Row
from cmfjax.errors import InputError
from cmfjax.files import Json, StrPath

_MAX_CHARACTERS = 131_072


def read_prompts(path: StrPath, columns: Columns = USUAL) -> list[Row]:
    """The prompts of a JSONL, JSON, CSV, TSV or text file. `docs/data.md` lists the shapes."""
    return _read(path, replace(columns, response=None), answered=False)


def read_examples(path: StrPath, columns: Columns = USUAL) -> list[Row]:
    """Like `read_prompts`, and each row must have a response."""
    return _read(path, columns, answered=True)


def _read(path: StrPath, columns: Columns, answered: bool) -> list[Row]:
    rows = []
    for line, value in read_records(path, columns):
        try:
            rows.append(replace(_to_row(value, columns, answered), file=str(path), line=line))
        except InputError as error:
            raise InputError(f"{path} line {line}: {error}") from None
    if not rows:
        raise InputError(f"{path} holds no prompts")
    return rows


def _to_row(value: Any, columns: Columns, answered: bool) -> Row:
    if isinstance(value, str):
        value, columns = {"prompt": value}, USUAL
    if not isinstance(value, dict):
        raise InputError('expected an object such as {"prompt": "..."}')
    fields = {column_name(key): item for key, item in value.items()}
    fields = _gather_messages(fields)
    parts = find_prompt(columns, fields)
    prompt = "\n\n".join(text for name in parts if (text := _text(fields, name)).strip())
    column = find_response(columns, fields) if answered else None
    response = _text(fields, column) if column else ""
    request: Request = prompt
    # Chat data sets often repeat the first message as a prompt; the messages say more.
    if fields.get("messages") is not None and not (
        prompt and response_names(columns) & fields.keys()
    ):
        request, reply = _conversation(fields["messages"])
        response = response if reply is None or not answered else reply
    if not last_text(request).strip():
        raise InputError(_lacks("prompt", parts[0] if parts else None, value))
    if answered and not response.strip():
        raise InputError(_lacks("response", column, value))
    lang, src = (str(fields.get(key) or "?") for key in ("lang", "src"))
    if any("\ud800" <= letter <= "\udfff" for letter in lang + src):
        raise InputError('"lang" or "src" is not valid Unicode')
    return Row("", response.strip() or None, lang, src).asking(_with_settings(request, fields))


def _gather_messages(fields: Json) -> Json:
    """ShareGPT calls the messages `conversations`, and TRL divides them between two columns."""
    if isinstance(fields.get("conversations"), list) and "messages" not in fields:
        return fields | {"messages": fields["conversations"]}
    asked, reply = fields.get("prompt"), fields.get("completion")
    if not isinstance(asked, list) or not all(isinstance(item, dict) for item in asked):
        return fields
    listed = {"prompt", "completion"} if isinstance(reply, list) else {"prompt"}
    messages = asked + reply if isinstance(reply, list) else asked
    return {"messages": messages} | {k: v for k, v in fields.items() if k not in listed}


def _with_settings(request: Request, fields: Json) -> Request:
    tools = parse_tools(with_numbers(fields.get("tools") or fields.get("functions")))
    _check("".join(tools), "tools")
    request = replace(as_conversation(request), tools=tools)
    request = with_arguments(request, with_numbers(fields.get("chat_template_kwargs")))
    return with_system(request, _text(fields, "system") or _text(fields, "system_prompt"))


def _lacks(role: str, column: str | None, record: Json) -> str:
    if column:
        return f'no "{role}": "{column}" is empty; fill it in or remove the row'
    return f'no "{role}"; the row has {list(record)!s:.100}. Name its column with --{role}-column'


def _text(fields: Json, name: str) -> str:
    item = fields.get(name)
    if item is None or isinstance(item, bool):
        return "" if item is None else json.dumps(item)
    if not isinstance(item, str):
        raise InputError(f'"{name}" must be text, not a list or an object')
    _check(item, name)
    return str(item)


def _check(text: str, name: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f'"{name}" has {len(text)} characters, and the limit is {_MAX_CHARACTERS}')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f'"{name}" is not valid Unicode') from None


def _conversation(value: Any) -> tuple[Conversation, str | None]:
    """The request, and the reply to it if there is one."""
    if not isinstance(value, list) or not value:
        raise InputError('"messages" must be a list of one or more messages')
    messages = parse_messages(map(_with_numbers_in_data, value))
    wholes = [*map(detailed, messages)]
    calls = (text for whole in wholes for call in whole.tool_calls for text in call)
    _check("".join([*(whole.content + whole.thinking for whole in wholes), *calls]), "messages")
    last, reply = wholes[-1], None
    if last.role == "assistant":
        messages.pop()
        text = last.content.strip() if last.tool_calls or last.thinking else last.content
        reply = Answer(text, last.thinking.strip(), last.tool_calls).written()
    if (request := from_messages(messages)) is None:
        raise InputError("the last message, or reply, follows no user's")
    return request, reply


def _with_numbers_in_data(message: Any) -> Any:
    """A message's own text may be a bare number, which stays as it was written."""
    if not isinstance(message, dict):
        return message
    return {k: v if isinstance(v, str) else with_numbers(v) for k, v in message.items()}
