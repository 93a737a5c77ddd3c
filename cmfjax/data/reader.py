"""The one reader of prompt and example files."""

import re
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from cmfjax._io.files import StrPath
from cmfjax.data.columns import USUAL, Columns, column_name, response_names
from cmfjax.data.conversations import as_conversation
from cmfjax.data.records import read_records
from cmfjax.data.rows import Row
from cmfjax.data.shapes import BlankError, Shaped, to_row
from cmfjax.data.values import Noted, TooLongError, is_blank, list_lines
from cmfjax.errors import InputError

_BOOKKEEPING = re.compile(
    r"(.*[ _.-])?(id|uuid|idx|index|split|dataset|score|timestamp|created_at|version|shadow_target)"
)
# pandas writes its row numbers under no heading.
_ROW_NUMBER = re.compile(r"(column 1|unnamed: 0|__index_level_0__)=\d+")


class Reading(NamedTuple):
    rows: list[Row]
    unused: list[str]
    """The columns and keys that hold something, and that no row took it from."""


def read_prompts(path: StrPath, columns: Columns = USUAL) -> list[Row]:
    """The prompts of a JSONL, JSON, CSV, TSV, Excel, Parquet or text file, gzipped or not.

    A row that cannot be read raises an `InputError` that names its line. A warning names the
    rows that are left out, as too long or for a formula with no value, and any column that is not
    read and could hold part of a prompt.
    """
    return read(path, columns, answered=False).rows


def read_examples(path: StrPath, columns: Columns = USUAL) -> list[Row]:
    """Like `read_prompts`, and each row must have a response."""
    return read(path, columns, answered=True).rows


def read(
    path: StrPath, columns: Columns, answered: bool | None, keep_blank: bool = False
) -> Reading:
    """With `answered=None`, a row may have a response or not.

    With `keep_blank`, a row that has no usable prompt is kept, with an empty one.
    """
    expected = {*response_names(columns), "rejected"} if answered is False else set()
    columns = replace(columns, response=None) if answered is False else columns
    rows: list[Row] = []
    unused: dict[str, None] = {}
    lost: dict[str, int] = {}
    giveaways, noted = [], defaultdict[str, list[int]](list)
    for line, record in read_records(path, columns):
        try:
            (row, left, giveaway), notes = _shaped(record, columns, answered, keep_blank)
        except InputError as error:
            raise InputError(f"{path} line {line}: {error}") from None
        except RecursionError:
            raise InputError(f"{path} line {line}: nested too deeply") from None
        for note in notes:
            noted[note].append(line)
        if not (row.prompt or keep_blank):
            continue
        rows.append(replace(row, file=str(path), line=line))
        giveaways += [f"{path} line {line}: {giveaway}"] if giveaway else []
        answers = [row.response or "", *(str(left[k]) for k in left if column_name(k) in expected)]
        for name, value in left.items():
            if not is_blank(value) and column_name(name) not in expected:
                unused[name] = None
                if name not in lost and _could_be_part(name, value, row, answers):
                    lost[name] = line
    remarks = [f"{path} {list_lines(lines)}: {note}" for note, lines in noted.items()]
    if not rows:
        raise InputError("; ".join(remarks) or f"{path} holds no prompts")
    for remark in remarks:
        warnings.warn(remark, stacklevel=3)
    # A prompt that lists the labels ends with the right one only now and then.
    if len(giveaways) >= 0.9 * len(rows):
        raise InputError(giveaways[0])
    if lost and not (columns.prompt and columns.required):
        warnings.warn(_not_read(path, lost), stacklevel=3)
    return Reading(rows, [*unused])


def _shaped(
    record: Any, columns: Columns, answered: bool | None, keep_blank: bool
) -> tuple[Shaped, set[str]]:
    """The record's row, whose prompt is empty if it cannot be used; and what to say about it."""
    nothing = Shaped(Row(""), {}, None)
    cells = record.items() if isinstance(record, dict) else ()
    noted = {name: cell for name, cell in cells if isinstance(cell, Noted)}
    try:
        shaped = to_row(record, columns, answered)
    except TooLongError as error:
        return nothing, {f"left out, as {error}"}
    except InputError as error:
        if keep_blank and isinstance(error, BlankError):
            return nothing, set()
        raise
    used = [cell for name, cell in noted.items() if name not in shaped.left]
    if void := {f"left out, as {cell.note}" for cell in used if cell.is_void}:
        return nothing, void
    return shaped, {cell.note for cell in used}


def _could_be_part(name: str, value: Any, row: Row, answers: list[str]) -> bool:
    """Not so an id, or a copy of what was read."""
    name, text = column_name(name), str(value).strip()
    if _BOOKKEEPING.fullmatch(name) or _ROW_NUMBER.fullmatch(f"{name}={text}"):
        return False
    is_whole_example = row.prompt in text and text.endswith(tuple(filter(None, answers)))
    said = [*answers, *(message.content for message in as_conversation(row.request).messages)]
    return not is_whole_example and all(text != part.strip() for part in said)


def _not_read(path: StrPath, lines: dict[str, int]) -> str:
    names = ", ".join(f"{name!r:.40} (line {line})" for name, line in [*lines.items()][:12])
    return (
        f"{path}: not read: {names}. To choose the columns, pass --prompt-column and "
        "--response-column; --prompt-column A+B joins two"
    )
