"""Writing a user's table back with new columns. What was text stays text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, count, zip_longest
from pathlib import Path
from typing import Any

from cmfjax._io.files import Json, publish
from cmfjax.data.columns import Columns, column_name
from cmfjax.data.delimited import read_cells
from cmfjax.data.records import MAX_BYTES, open_records, read_records
from cmfjax.data.values import Number
from cmfjax.errors import InputError

SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")
# A spreadsheet runs such a cell as a formula, unless it is only a number.
_FORMULA = re.compile(r"(?![+-][\d.,]+%?\Z)\s*[=+@-](?!\Z)")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_CELL_CHARACTERS = 32_767


@dataclass(frozen=True)
class Table:
    """A file as it was written, with each of the rows that were read from it."""

    kind: str
    content: bytes | str
    records: list[Json]
    """By their headings, as those were spelled."""
    cells: Sequence[tuple[int, list[str]]] = ()
    """Of a spreadsheet: each line, with titles and blank ones."""
    header_line: int = 0
    lines: Sequence[int] = ()
    part: str = ","
    """The delimiter, or the title of the sheet."""

    @classmethod
    def read(cls, path: Path, columns: Columns, lines: Sequence[int]) -> "Table":
        kind, content = open_records(path, columns)
        if kind == "delimited" and isinstance(content, str):
            cells, header, part = read_cells(path, content, columns)
        elif kind == "workbook" and isinstance(content, bytes):
            from cmfjax.data.workbooks import read_sheet  # openpyxl is slow to import

            cells, header, part = read_sheet(path, content, columns, MAX_BYTES)
        else:
            found = (record for _, record in read_records(path, columns))
            return cls(kind, content, [r if isinstance(r, dict) else {"prompt": r} for r in found])
        by_line, names = dict(cells), list[str]()
        for number, name in zip_longest(range(1, _width(cells) + 1), by_line[header]):
            names.append(name if name and name not in names else f"column {number}")
        records: list[Json] = [dict(zip_longest(names, by_line[n], fillvalue="")) for n in lines]
        return cls(kind, content, records, cells, header, lines, part)


def check_suffix(out: Path) -> None:
    if out.suffix.lower() not in SUFFIXES:
        raise InputError(f"{out} must end in one of {', '.join(SUFFIXES)}")
    if out.suffix.lower() == ".parquet" and not find_spec("pyarrow"):
        raise InputError(f"{out}: Parquet needs `pip install 'cmfjax[parquet]'`")


def write_table(table: Table, new: Mapping[str, Sequence[Any]], out: Path) -> list[str]:
    """`new` holds a value for each record. Returns the new columns' names, which replace none."""
    taken = {column_name(name) for name in _headings(table.records)}
    prefixes = chain(["", "predicted_"], (f"predicted_{n}_" for n in count(2)))
    prefix = next(p for p in prefixes if taken.isdisjoint(p + name for name in new))
    new, suffix = {prefix + name: values for name, values in new.items()}, out.suffix.lower()
    if suffix == ".xlsx":
        data = _as_workbook(table, new)
    elif suffix == ".parquet":
        data = _as_parquet(table, new)
    elif suffix in (".csv", ".tsv"):
        own = table.part if table.kind == "delimited" and table.part != "\t" else ","
        data = _as_delimited(_grid(table, new), "\t" if suffix == ".tsv" else own)
    else:
        rows = map(_json, _records(table, new))
        text = "[\n" + ",\n".join(rows) + "\n]" if suffix == ".json" else "\n".join(rows)
        data = f"{text}\n".encode(errors="backslashreplace")
    with publish(out) as stream:
        stream.write(data)
    return [*new]


def _headings(records: Iterable[Json]) -> list[str]:
    return [*dict.fromkeys(name for record in records for name in record)]


def _width(cells: Iterable[tuple[int, list[str]]]) -> int:
    return max(len(row) for _, row in cells)


def _records(table: Table, new: Mapping[str, Sequence[Any]]) -> list[Json]:
    added = (dict(zip(new, row, strict=True)) for row in zip(*new.values(), strict=True))
    return [record | more for record, more in zip(table.records, added, strict=True)]


def _added(table: Table, new: Mapping[str, Sequence[Any]]) -> dict[int, Sequence[Any]]:
    """A spreadsheet's new cells, by line."""
    rows = zip(*new.values(), strict=True)
    return {table.header_line: [*new]} | dict(zip(table.lines, rows, strict=True))


def _grid(table: Table, new: Mapping[str, Sequence[Any]]) -> list[list[Any]]:
    if not table.cells:
        records = _records(table, new)
        names = [*_headings(table.records), *new]
        return [names, *([record.get(name) for name in names] for record in records)]
    added, width = _added(table, new), _width(table.cells)
    return [
        [*row, *[""] * (width - len(row)), *added[line]] if line in added else row
        for line, row in table.cells
    ]


def _json(value: Any) -> str:
    """With each number as it was written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(k)}: {_json(item)}" for k, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def _text(value: Any) -> str:
    return "" if value is None else str(value) if isinstance(value, str) else _json(value)


def _as_delimited(grid: Iterable[Sequence[Any]], delimiter: str) -> bytes:
    def inert(value: Any) -> str:
        runs = not isinstance(value, Number) and _FORMULA.match(_text(value))
        return "'" * bool(runs) + _text(value)

    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(map(inert, r) for r in grid)
    written = text.getvalue()
    # Excel needs the mark to read UTF-8, and some other programs take it for part of a heading.
    return written.encode("ascii" if written.isascii() else "utf-8-sig", "backslashreplace")


def _as_workbook(table: Table, new: Mapping[str, Sequence[Any]]) -> bytes:
    """A workbook keeps its sheets, formulas and formats."""
    import openpyxl

    if table.kind == "workbook" and isinstance(table.content, bytes):
        book = openpyxl.load_workbook(io.BytesIO(table.content), rich_text=True)
        sheet, rows, first = book[table.part], _added(table, new), _width(table.cells) + 1
        # A formula whose value is an empty text was read as an empty cell.
        while any(sheet.cell(line, first + n).value for line in rows for n in range(len(new))):
            first += 1
    else:
        book = openpyxl.Workbook()
        sheet, rows, first = book.worksheets[0], dict(enumerate(_grid(table, new), 1)), 1
    for line, row in rows.items():
        for column, value in enumerate(row, first):
            if isinstance(value, Number) and len(value) <= 15:  # as many digits as Excel has
                value = json.loads(value)
            if isinstance(value, int | float):
                sheet.cell(line, column, value)
            elif len(text := _text(value)) > _CELL_CHARACTERS:
                raise InputError(f"row {line} has a text too long for a workbook; write a .csv")
            elif text:
                escaped = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
                sheet.cell(line, column, escaped).data_type = "s"
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def _as_parquet(table: Table, new: Mapping[str, Sequence[Any]]) -> bytes:
    import pyarrow
    import pyarrow.parquet

    if table.kind == "parquet":
        written = pyarrow.parquet.read_table(pyarrow.BufferReader(table.content))
    else:
        values = {n: [record.get(n) for record in table.records] for n in _headings(table.records)}
        written = pyarrow.table(
            {n: [None if v is None else _text(v) for v in column] for n, column in values.items()}
        )
    for name, column in new.items():
        written = written.append_column(name, pyarrow.array(column))
    pyarrow.parquet.write_table(written, saved := io.BytesIO())
    return saved.getvalue()
