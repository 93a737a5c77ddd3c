"""Rows of a CSV or TSV file, as spreadsheets save them."""

import csv
import io
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from cmfjax.data.columns import Columns, column_name, known_names, prompt_names
from cmfjax.errors import InputError

_DELIMITERS = ",;\t"
_MAX_TITLE_ROWS = 20
# With one column nothing is delimited, so a comma is part of the text.
_NO_DELIMITER = "\x1f"


class Header(NamedTuple):
    titles: int
    """How many lines stand above it."""
    delimiter: str
    names: list[str]


def find_header(text: str, columns: Columns) -> Header | None:
    """Of the first lines that name a prompt column, the one that names the most columns."""
    lines = text.split("\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS]
    candidates = [
        Header(number, delimiter, names)
        for number, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if prompt_names(columns).intersection(names := _names(line, delimiter))
    ]

    def known(header: Header) -> int:
        return len(known_names(columns).intersection(header.names))

    header = max(candidates, key=lambda h: (known(h), -h.titles, len(h.names)), default=None)
    if header is None or known(header) > 1:
        return header
    # Below a row as full as itself, it is more likely a row whose label is "question".
    above = lines[header.titles - 1] if header.titles else ""
    filled = [sum(map(bool, names)) for names in (_names(above, header.delimiter), header.names)]
    return None if filled[0] == filled[1] > 1 else header


def read_delimited(path: Path, text: str, columns: Columns) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line, and its cells by heading."""
    header = find_header(text, columns)
    if header is None:
        first = text.lstrip().partition("\n")[0]
        raise InputError(
            f'{path}: no header row with a "{columns.prompt or "prompt"}" column; the file starts '
            f"{first[:80]!r}. Add a header, or pass --prompt-column and --response-column"
        )
    names = header.names
    for name in known_names(columns):
        if names.count(name) > 1:
            raise InputError(f'{path} line {header.titles + 1}: two columns are named "{name}"')
    for line, cells in _rows(path, text, header):
        if any(cells[len(names) :]):
            raise InputError(
                f"{path} line {line}: more cells than headings; "
                f"quote text that holds {header.delimiter!r}"
            )
        # The header comes again where files were joined.
        if any(cells) and list(map(column_name, cells)) != names:
            yield line, {name: cell for name, cell in zip_longest(names, cells) if name}


def _rows(path: Path, text: str, header: Header) -> list[tuple[int, list[str]]]:
    table = text.split("\n", header.titles)[-1]
    delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER

    def parse(quoted: bool) -> list[tuple[int, list[str]]]:
        reader = csv.reader(
            io.StringIO(table),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        rows, line = [], header.titles + 1
        try:
            for cells in reader:
                rows.append((line, [cell.strip() for cell in cells]))
                line = header.titles + reader.line_num + 1
        except csv.Error as error:
            # Scripts write tab-separated text with no quoting, and then a quote is only a quote.
            if quoted and delimiter == "\t":
                return parse(quoted=False)
            raise InputError(f"{path} line {line}: not valid CSV: {error}") from None
        return rows

    return parse(quoted=True)[1:]


def _names(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [column_name(cell) for cell in cells]
