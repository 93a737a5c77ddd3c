"""A user's table as entries: cortiq's JSONL, or two plain columns."""

from dataclasses import dataclass
from typing import Any

from cmfjax._io.files import Json, StrPath
from cmfjax.data import read_examples
from cmfjax.data.columns import USUAL, Columns
from cmfjax.data.records import read_records
from cmfjax.errors import InputError


@dataclass(frozen=True)
class TableEntry:
    keys: list[str]
    cards: dict[str, Json]
    """By language: `card`, and `fields`."""
    line: int


def read_entries(path: StrPath, columns: Columns = USUAL) -> list[TableEntry]:
    """Rows with `keys` and a card for each language; or a key and its answer, as in examples."""
    records = list(read_records(path, columns))
    if not any(isinstance(value, dict) and "keys" in value for _, value in records):
        return [
            TableEntry(
                [row.prompt],
                {"en" if row.lang == "?" else row.lang: {"card": row.response, "fields": {}}},
                row.line,
            )
            for row in read_examples(path, columns)
        ]
    return [_entry(value, f"{path} line {line}", line) for line, value in records]


def _entry(value: Any, place: str, line: int) -> TableEntry:
    keys = value.get("keys") if isinstance(value, dict) else None
    if not (
        isinstance(keys, list)
        and all(isinstance(key, str) for key in keys)
        and any(map(str.strip, keys))
    ):
        raise InputError(
            f'{place}: "keys" must be a list of text, with at least one that is not blank'
        )
    cards = {}
    for lang, stored in value.items():
        if isinstance(stored, dict):
            card, fields = stored.get("card"), stored.get("fields") or {}
            if not isinstance(fields, dict) or not all(
                isinstance(text, str) for text in (card, *fields.values())
            ):
                raise InputError(f'{place}: {lang!r} needs a "card", and any "fields", as text')
            cards[lang] = {"card": card, "fields": fields}
    if not cards:
        raise InputError(f'{place}: no language, such as "en": {{"card": "..."}}')
    return TableEntry(keys, cards, line)
