"""What a cell or a key can hold, and how it becomes text."""

import json
from collections.abc import Sequence
from typing import Any

from cmfjax.errors import InputError

MAX_CHARACTERS = 131_072
_LINES_SHOWN = 10


class Number(str):
    """A number, as it was written."""


class Noted(str):
    """A cell about which the user must be told, if it is read."""

    note: str
    """What its row has, such as "a date, read as 2024-01-05"."""
    is_void: bool
    """Whether it only stands where a value should be."""

    @classmethod
    def of(cls, text: str, note: str, is_void: bool = False) -> "Noted":
        cell = cls(text)
        cell.note, cell.is_void = note, is_void
        return cell


class TooLongError(InputError):
    """A field is past the limit."""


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
        raise TooLongError(f'"{name}" has over {MAX_CHARACTERS} characters')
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


def list_lines(lines: Sequence[int]) -> str:
    shown = ", ".join(map(str, lines[:_LINES_SHOWN]))
    more = f" and {len(lines) - _LINES_SHOWN} more" * (len(lines) > _LINES_SHOWN)
    return f"line{'s' * (len(lines) > 1)} {shown}{more}"
