"""Rows of an Excel workbook."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell

# The public readers pad each row to its last formatted cell, and do not say what is hidden.
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from cmfjax.data.cells import shown
from cmfjax.data.columns import Columns
from cmfjax.data.tables import Header, by_heading, headers, no_header
from cmfjax.data.values import Noted, list_lines
from cmfjax.errors import InputError

_MOST_ROWS, _BYTES_A_CELL = 1 << 20, 32
_UNSAVED = "a formula has no saved value; open the workbook in a spreadsheet program, and save it"


class _Sheet(NamedTuple):
    rows: list[list[str]]
    hidden_lines: list[int]
    hidden_columns: list[str]
    is_hidden: bool


def read_workbook(
    path: Path, data: bytes, columns: Columns, max_bytes: int
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """The first sheet that has a header. A row's line is its number in the sheet."""
    sheets = _sheets(path, data, max_bytes)
    if not sheets:
        return iter(())
    title, header = _first_table(path, sheets, columns)
    sheet = sheets[title]
    if others := [other for other in sheets if other != title]:
        warnings.warn(f"{path}: only the sheet {title!r} is read, not {others}", stacklevel=2)
    hidden = [f"sheet {title!r}"] * sheet.is_hidden
    hidden += [list_lines(sheet.hidden_lines)] if sheet.hidden_lines else []
    if hidden := hidden + [f"column {name!r:.40}" for name in sheet.hidden_columns]:
        said = f"{path}: what is hidden is read too: {'; '.join(hidden)}. Delete it to leave it out"
        warnings.warn(said, stacklevel=2)
    below = [*enumerate(sheet.rows, 1)][len(header.above) + 1 :]
    return by_heading(path, header, below, columns)


def read_sheet(
    path: Path, data: bytes, columns: Columns, max_bytes: int
) -> tuple[list[tuple[int, list[str]]], int, str]:
    """What `read_workbook` reads: every row with its line, the header's line, and the title."""
    sheets = _sheets(path, data, max_bytes)
    title, header = _first_table(path, sheets, columns)
    return [*enumerate(sheets[title].rows, 1)], len(header.above) + 1, title


def _first_table(path: Path, sheets: dict[str, _Sheet], columns: Columns) -> tuple[str, Header]:
    for title, sheet in sheets.items():
        header = max(headers(sheet.rows, columns), key=lambda found: found.rank, default=None)
        if header is not None and not header.is_doubtful:
            return title, header
    raise no_header(path, ",".join(next(filter(any, next(iter(sheets.values())).rows))), columns)


def _sheets(path: Path, data: bytes, max_bytes: int) -> dict[str, _Sheet]:
    """Those that are not empty, the visible ones first."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        _Budget(max_bytes).spend(sum(part.file_size for part in archive.filelist))
        # XlsxWriter saves 0 for each formula, and asks for all to be computed on opening.
        zero_is_unsaved = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions that it drops
            closing(openpyxl.load_workbook(io.BytesIO(data), True, data_only=True)) as book,
        ):
            budget = _Budget(max_bytes)
            ordered = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
            sheets = {s.title: _read(s, budget, zero_is_unsaved) for s in ordered}
    except MemoryError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path} cannot be read as an Excel workbook: {error}") from None
    return {title: sheet for title, sheet in sheets.items() if sheet.rows}


class _Budget:
    def __init__(self, limit: int) -> None:
        self._limit, self._spent = limit, 0

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise ValueError(f"it unpacks to over {self._limit / (1 << 30):g} GiB")


class _Parser(WorkSheetParser):
    zero_is_unsaved = False

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell, formula = super().parse_cell(element), element.findtext(FORMULA_TAG)
        saved = element.findtext(VALUE_TAG)
        is_unsaved = self.zero_is_unsaved if saved == "0" else not saved
        if formula is not None and is_unsaved and element.get("t") not in ("str", "inlineStr"):
            cell["value"] = Noted.of(f"={formula}", _UNSAVED, is_void=True)
        return cell


def _fill_down(rows: list[list[str]], merged: Any, budget: _Budget) -> None:
    """A cell that is merged over several rows belongs to each, but is stored only in the first."""
    column, spanned = merged.min_col - 1, rows[merged.min_row - 1 : merged.max_row]
    budget.spend(_BYTES_A_CELL * merged.min_col * len(spanned))
    for row in filter(None, spanned[1:]) if spanned and spanned[0][column:] else ():
        row += [""] * (column + 1 - len(row))
        row[column] = spanned[0][column]


def _read(sheet: Any, budget: _Budget, zero_is_unsaved: bool) -> _Sheet:
    book, rows = sheet.parent, list[list[str]]()
    with sheet._get_source() as source:
        formats = book._date_formats, book._timedelta_formats
        parser = _Parser(source, sheet._shared_strings, True, book.epoch, *formats)
        parser.zero_is_unsaved = zero_is_unsaved
        for line, parsed in parser.parse():
            cells = [ReadOnlyCell(sheet, **c) for c in parsed if c["value"] not in (None, "")]
            if not cells:
                continue
            if not len(rows) < line <= _MOST_ROWS:
                raise ValueError(f"row {line} is out of place")
            texts = {cell.column: shown(cell.value, cell.number_format) for cell in cells}
            budget.spend(_BYTES_A_CELL * max(texts) + sum(map(len, texts.values())))
            rows += [[] for _ in range(len(rows) + 1, line)]
            rows.append([texts.get(column, "") for column in range(1, max(texts) + 1)])
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        _fill_down(rows, merged, budget)

    def hidden(dimensions: dict[str, dict[str, str]]) -> list[dict[str, str]]:
        return [found for found in dimensions.values() if found.get("hidden") in ("1", "true")]

    lines = sorted(int(found["r"]) for found in hidden(parser.row_dimensions) if "r" in found)
    spans = [slice(int(c["min"]) - 1, int(c["max"])) for c in hidden(parser.column_dimensions)]
    tops = (next((row[span] for row in rows if any(row[span])), []) for span in spans)
    return _Sheet(
        rows,
        [line for line in lines if line <= len(rows) and rows[line - 1]],
        [name for top in tops for name in top if name],
        sheet.sheet_state != "visible",
    )
