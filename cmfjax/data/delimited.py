"""Rows of a CSV or TSV file, as spreadsheets save them."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cmfjax.data.columns import Columns
from cmfjax.data.tables import MAX_TITLE_ROWS, Header, by_heading, headers, no_header
from cmfjax.errors import InputError

_DELIMITERS = ",;\t"
# With one column nothing is delimited, so a comma is part of the text.
_NO_DELIMITER = "\x1f"
_QUOTED = re.compile(r'"[^"]*"')
_LINES_SHOWN = 5


class _Record(NamedTuple):
    line: int
    cells: list[str]
    written: list[str]
    """Its lines in the file."""


def find_header(text: str, columns: Columns) -> tuple[Header, str] | None:
    """The line that names the most columns, and its delimiter."""
    lines = text.split("\n", MAX_TITLE_ROWS)[:MAX_TITLE_ROWS]
    lines = ["" if line.startswith("sep=") else line for line in lines]  # Excel's own hint
    candidates = [
        (header, delimiter)
        for delimiter in _DELIMITERS
        for header in headers([_cells(line, delimiter) for line in lines], columns)
    ]
    best = max(candidates, key=lambda found: found[0].rank, default=None)
    return None if best is None or best[0].is_doubtful else best


def read_delimited(
    path: Path, text: str, columns: Columns
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row's first line, and its cells by heading."""
    if (found := find_header(text, columns)) is None:
        raise no_header(path, text.lstrip().partition("\n")[0], columns)
    header, delimiter = found
    width = len(header.names)
    delimiter = delimiter if width > 1 else _NO_DELIMITER
    heading, *records = _parse(path, text, len(header.above), delimiter)
    for record in records:
        if "".join(record.cells[width:]).strip():
            raise InputError(
                f"{path} line {record.line}: more cells than headings; "
                f"quote text that holds {delimiter!r}"
            )
        _check_quotes(path, record, delimiter, width)
    if delimiter != "\t" and not _has_space_after(heading, delimiter):
        _warn_of_cut_text(path, records, delimiter)
    return by_heading(path, header, ((record.line, record.cells) for record in records), columns)


def read_cells(
    path: Path, text: str, columns: Columns
) -> tuple[list[tuple[int, list[str]]], int, str]:
    """A table that `read_delimited` takes: every row with its line, the header's line, and the
    delimiter.
    """
    found = find_header(text, columns)
    assert found is not None
    header, delimiter = found
    records = _parse(
        path, text, len(header.above), delimiter if len(header.names) > 1 else _NO_DELIMITER
    )
    titles = [(line, [*cells]) for line, cells in enumerate(header.above, 1)]
    return titles + [(r.line, r.cells) for r in records], len(titles) + 1, delimiter


def _parse(path: Path, text: str, skip: int, delimiter: str, quoted: bool = True) -> list[_Record]:
    lines = io.StringIO(text).readlines()[skip:]
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    # A field that is too long is named later, and costs only its own row.
    records, start, usual_limit = [], 0, csv.field_size_limit(len(text) + 1)
    try:
        for cells in reader:
            records.append(_Record(skip + start + 1, cells, lines[start : reader.line_num]))
            start = reader.line_num
    except csv.Error as error:
        # Scripts write tab-separated text with no quoting, and then a quote is only a quote.
        if quoted and delimiter == "\t":
            return _parse(path, text, skip, delimiter, quoted=False)
        raise InputError(f"{path} line {skip + start + 1}: not valid CSV: {error}") from None
    finally:
        csv.field_size_limit(usual_limit)
    return records


def _check_quotes(path: Path, record: _Record, delimiter: str, width: int) -> None:
    """Two stray quotes make one cell of all the rows between them."""

    def could_be_a_row(line: str) -> bool:
        cells = line.split(delimiter)
        return len(cells) == width > 1 and bool(cells[0].strip()) and f"{delimiter} " not in line

    lines = [line for line in record.written if line.strip()]
    if len(lines) > 1 and all(map(could_be_a_row, lines)):
        cause = (
            f"{path} line {record.line}: a quote opens here and closes on line "
            f"{record.line + len(record.written) - 1}, which makes one row of {len(lines)} lines "
            'that look like rows; write a quote that is part of the text as "" in a quoted cell'
        )
        if delimiter == "\t":
            raise InputError(cause)
        warnings.warn(cause, stacklevel=2)


def _warn_of_cut_text(path: Path, records: list[_Record], delimiter: str) -> None:
    """A comma with a space after it is punctuation, unless the whole file is typed that way."""
    spaced = [record for record in records if _has_space_after(record, delimiter)]
    if len(spaced) > len(records) / 2:
        spaced = [r for r in spaced if re.search(rf"{delimiter}\S", _unquoted(r))]
    if spaced:
        first, *others = spaced
        lines = ", ".join(str(record.line) for record in others[:_LINES_SHOWN])
        warnings.warn(
            f"{path} line {first.line}: read as {first.cells!s:.120}; if the {delimiter!r} is "
            "part of the text, put the text in quotes"
            + (f". Lines like it: {len(others)} more, from {lines}" if others else ""),
            stacklevel=2,
        )


def _has_space_after(record: _Record, delimiter: str) -> bool:
    return bool(re.search(rf'{delimiter} +[^\s"{delimiter}]', _unquoted(record)))


def _unquoted(record: _Record) -> str:
    return _QUOTED.sub('"', "".join(record.written))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
