"""Rows of a CSV or TSV file, as spreadsheets save them."""

import csv
import io
from collections.abc import Collection, Iterator
from pathlib import Path

from cmfjax.errors import InputError

_DELIMITERS = ",;\t"
_MAX_TITLE_ROWS = 10


def read_delimited(
    path: Path, text: str, headings: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line and its cells by heading. The header has one of `headings`."""
    lines = text.split("\n")
    headers = [
        (len(_cells(line, delimiter)), -number, delimiter)
        for number, line in enumerate(lines[:_MAX_TITLE_ROWS])
        for delimiter in _DELIMITERS
        if any(cell.strip().lower() in headings for cell in _cells(line, delimiter))
    ]
    if not headers:
        raise InputError(f"{path}: no header row; name a column one of {', '.join(headings)}")
    _, negated, delimiter = max(headers, key=lambda header: header[:2])
    rows = csv.reader(
        io.StringIO("\n".join(lines[-negated:])), delimiter=delimiter, strict=delimiter != "\t"
    )
    line = 1 - negated
    try:
        names = next(rows)
        line = rows.line_num + 1 - negated
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path} line {line}: more cells than headings; "
                    f"quote text that holds {delimiter!r}"
                )
            if any(cell.strip() for cell in cells):
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            line = rows.line_num + 1 - negated
    except csv.Error as error:
        raise InputError(f"{path} line {line}: {error}") from None


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return []
