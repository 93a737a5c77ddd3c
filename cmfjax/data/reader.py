"""The one reader of prompt and example files: JSONL, a JSON array, CSV, TSV or plain text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cmfjax.data.conversations import Conversation, Message, parse_messages, with_system
from cmfjax.data.delimited import read_delimited
from cmfjax.data.rows import Row
from cmfjax.errors import InputError
from cmfjax.files import StrPath, read_text

_PROMPT_KEYS = ("prompt", "text", "key")
_RESPONSE_KEYS = ("response", "completion", "label", "answer", "value")


def read_prompts(path: StrPath) -> list[Row]:
    """Rows with a `prompt` (or `text`), and optionally `response`, `system`, `lang` and `src`.

    A row may have `messages` in place of a prompt. A final assistant's message is its response.
    """
    rows = [_to_row(value, str(path), line) for line, value in read_records(path)]
    if not rows:
        raise InputError(f"{path} holds no prompts")
    return rows


def read_examples(path: StrPath) -> list[Row]:
    """Rows that must also have a `response` (or `completion`, or `label`)."""
    rows = read_prompts(path)
    for row in rows:
        if not row.response:
            raise InputError(f'{row.place}: no "response"; each example needs a prompt and one')
    return rows


def read_records(path: StrPath) -> Iterator[tuple[int, Any]]:
    """Each row of a file, with the line that it starts on."""
    path, text = Path(path), read_text(path)
    # Not splitlines: that also cuts at separators which JSON strings may hold.
    lines = text.split("\n")
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    opening = text.lstrip()[:1]
    if path.suffix.lower() in (".csv", ".tsv"):
        yield from read_delimited(path, text, _PROMPT_KEYS)
    elif opening == "[" and path.suffix.lower() == ".json":
        yield from enumerate(_parse(text, path, 1), 1)
    elif opening == "{" or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        yield from ((number, _parse(line, path, number)) for number, line in numbered)
    else:
        yield from ((number, line.strip()) for number, line in numbered)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        # Numbers stay as written, so that the label 1.50 is not taught as 1.5.
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        place = f"{path} line {line + error.lineno - 1}"
        raise InputError(f"{place}: not valid JSON: {error.msg} (column {error.colno})") from None
    except RecursionError:
        raise InputError(f"{path} line {line}: nested too deeply") from None


def _to_row(value: Any, file: str, line: int) -> Row:
    record = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(record, dict):
        raise InputError(f'{file} line {line}: expected an object such as {{"prompt": "..."}}')
    fields = {key.strip().lower(): item for key, item in record.items() if item is not None}

    def text_of(*keys: str) -> str | None:
        key = next((key for key in keys if key in fields), None)
        if key is None:
            return None
        item = json.dumps(fields[key]) if isinstance(fields[key], bool) else fields[key]
        if not isinstance(item, str):
            raise InputError(f'{file} line {line}: "{key}" must be text, not a list or an object')
        try:
            item.encode()
        except UnicodeEncodeError:
            raise InputError(f'{file} line {line}: "{key}" is not valid Unicode') from None
        return item

    prompt, response = text_of(*_PROMPT_KEYS), text_of(*_RESPONSE_KEYS)
    earlier: list[Message] = []
    if "messages" in fields and prompt is None:
        earlier = _messages(fields["messages"], f"{file} line {line}")
        if earlier[-1].role == "assistant":
            response = earlier.pop().content
        if not earlier or earlier[-1].role != "user":
            raise InputError(f"{file} line {line}: the last message, or reply, follows no user's")
        prompt = earlier.pop().content
    if prompt is None or not prompt.strip():
        raise InputError(f'{file} line {line}: no "prompt"; the row has {list(record)!s:.100}')
    lang, src = (str(fields.get(key, "?")) for key in ("lang", "src"))
    request = with_system(Conversation(tuple(earlier), prompt), text_of("system"))
    return Row(prompt, response and response.strip(), lang, src, file, line).asking(request)


def _messages(value: Any, place: str) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise InputError(f'{place}: "messages" must be a list of one or more messages')
    try:
        messages = parse_messages(value)
        "".join(message.content for message in messages).encode()
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except UnicodeEncodeError:
        raise InputError(f'{place}: "messages" is not valid Unicode') from None
    return messages
