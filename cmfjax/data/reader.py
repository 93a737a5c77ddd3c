"""The one reader of prompt and example files."""

import json
from dataclasses import replace
from typing import Any

from cmfjax.data.columns import (
    USUAL,
    Columns,
    column_name,
    find_prompt,
    find_response,
    response_names,
)
from cmfjax.data.conversations import Conversation, Message, parse_messages, with_system
from cmfjax.data.records import read_records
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
    parts = find_prompt(columns, fields)
    prompt = "\n\n".join(text for name in parts if (text := _text(fields, name)).strip())
    column = find_response(columns, fields) if answered else None
    response = _text(fields, column) if column else ""
    earlier: list[Message] = []
    # Chat data sets often repeat the first message as a prompt; the messages say more.
    if fields.get("messages") is not None and not (
        prompt and response_names(columns) & fields.keys()
    ):
        earlier, prompt, reply = _conversation(fields["messages"])
        response = response if reply is None or not answered else reply
    if not prompt.strip():
        raise InputError(_lacks("prompt", parts[0] if parts else None, value))
    if answered and not response.strip():
        raise InputError(_lacks("response", column, value))
    lang, src = (str(fields.get(key) or "?") for key in ("lang", "src"))
    request = with_system(Conversation(tuple(earlier), prompt), _text(fields, "system"))
    return Row(prompt, response.strip() or None, lang, src).asking(request)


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
    return item


def _check(text: str, name: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f'"{name}" has {len(text)} characters, and the limit is {_MAX_CHARACTERS}')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f'"{name}" is not valid Unicode') from None


def _conversation(value: Any) -> tuple[list[Message], str, str | None]:
    """The earlier messages, the user's last one, and the reply to it if there is one."""
    if not isinstance(value, list) or not value:
        raise InputError('"messages" must be a list of one or more messages')
    messages = parse_messages(value)
    _check("".join(message.content for message in messages), "messages")
    reply = messages.pop().content if messages[-1].role == "assistant" else None
    if not messages or messages[-1].role != "user":
        raise InputError("the last message, or reply, follows no user's")
    return messages[:-1], messages[-1].content, reply
