"""A table's header, and its rows by heading, whether it came from text or from a workbook."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from cmfjax.data.columns import Columns, column_name, known_names, prompt_names
from cmfjax.data.values import Noted, trimmed
from cmfjax.errors import InputError

MAX_TITLE_ROWS = 20
# Excel writes these into CSV too.
_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!)")


class Header(NamedTuple):
    above: Sequence[Sequence[str]]
    """The rows before it, which are taken for a title."""
    names: list[str]
    known: int
    """How many of the names have a meaning to us."""

    @property
    def rank(self) -> tuple[int, int, int]:
        return self.known, -len(self.above), len(self.names)

    @property
    def is_doubtful(self) -> bool:
        """Below a row as full as itself, it is more likely a row that says "question"."""
        return (
            self.known < 2 and bool(self.above) and _filled(self.above[-1]) == _filled(self.names)
        )


def headers(rows: Sequence[Sequence[str]], columns: Columns) -> Iterator[Header]:
    """Each of the first rows that names a prompt column."""
    for number, cells in enumerate(rows[:MAX_TITLE_ROWS]):
        names = [*map(column_name, cells)]
        if prompt_names(columns).intersection(names):
            yield Header(rows[:number], names, len(known_names(columns).intersection(names)))


def no_header(path: Path, start: str, columns: Columns) -> InputError:
    return InputError(
        f'{path}: no header row with a "{columns.prompt or "prompt"}" column; the file starts '
        f"{start[:80]!r}. Add a header, or name the column with --prompt-column"
    )


def by_heading(
    path: Path, header: Header, rows: Iterable[tuple[int, list[str]]], columns: Columns
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """`rows` are those below the header, each with its line."""
    names, heading_line = header.names, len(header.above) + 1
    for name in known_names(columns):
        if names.count(name) > 1:
            raise InputError(f'{path} line {heading_line}: two columns are named "{name}"')
    for line, cells in enumerate(header.above, 1):
        if _filled(cells) >= _filled(names):
            warnings.warn(
                f"{path} line {line} is not read, as it stands above the header on line "
                f"{heading_line}; if it is a row, put a header first",
                stacklevel=2,
            )
            break
    for line, cells in rows:
        # The header comes again where files were joined.
        if _filled(cells) and [*map(column_name, cells)] != names:
            record: dict[str, str | None] = {}
            for number, (name, cell) in enumerate(zip_longest(names, cells), 1):
                text = cell and _cleaned(cell)
                if name and name not in record:
                    record[name] = text
                elif text:
                    record[f"column {number}"] = text
            yield line, record


def _cleaned(cell: str) -> str:
    if _ERROR.fullmatch(cell.strip()):
        return Noted.of(cell, f"a formula failed with {cell.strip()}", is_void=True)
    return cell if isinstance(cell, Noted) else trimmed(cell)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
