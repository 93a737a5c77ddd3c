"""What a cell or a key can hold, and how it becomes text."""

import json
from typing import Any

from cmfjax.errors import InputError

MAX_CHARACTERS = 131_072


class Number(str):
    """A number, as it was written."""


def with_numbers(value: Any) -> Any:
    """A part of a row with its numbers as numbers, for where it is data and not text."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(with_numbers, value)]
    return json.loads(value) if isinstance(value, Number) else value


def as_text(value: Any, name: str) -> str:
    if value is None or isinstance(value, bool):
        return "" if value is None else json.dumps(value)
    if not isinstance(value, str):
        raise InputError(f'"{name}" must be text, not a list or an object')
    check_text(value, name)
    return str(value)


def check_text(text: str, name: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f'"{name}" has {len(text)} characters, and the limit is {MAX_CHARACTERS}')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f'"{name}" is not valid Unicode') from None


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def trimmed(text: str) -> str:
    """`text` without the space around it, except an indent such as code has."""
    body = text.strip()
    indent = text[: text.find(body)].rpartition("\n")[2]
    least = 2 if "\n" in body else 4
    is_indent = not indent.strip(" \t") and len(indent.expandtabs(4)) >= least
    return indent + body if is_indent else body
