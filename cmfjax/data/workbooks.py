"""Rows of an Excel workbook."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from cmfjax.data.columns import Columns
from cmfjax.data.tables import Header, by_heading, headers, no_header
from cmfjax.errors import InputError

_DIGITS_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


def read_workbook(
    path: Path, data: bytes, columns: Columns, max_bytes: int
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """The first sheet that has a header. A row's line is its number in the sheet."""
    sheets = _sheets(path, data, max_bytes)
    if not sheets:
        return iter(())
    title, header = _first_table(path, sheets, columns)
    if others := [other for other in sheets if other != title]:
        warnings.warn(f"{path}: only the sheet {title!r} is read, not {others}", stacklevel=2)
    return by_heading(
        path, header, [*enumerate(sheets[title], 1)][len(header.above) + 1 :], columns
    )


def read_sheet(
    path: Path, data: bytes, columns: Columns, max_bytes: int
) -> tuple[list[tuple[int, list[str]]], int, str]:
    """What `read_workbook` reads: every row with its line, the header's line, and the title."""
    sheets = _sheets(path, data, max_bytes)
    title, header = _first_table(path, sheets, columns)
    return [*enumerate(sheets[title], 1)], len(header.above) + 1, title


def _first_table(
    path: Path, sheets: dict[str, list[list[str]]], columns: Columns
) -> tuple[str, Header]:
    for title, rows in sheets.items():
        header = max(headers(rows, columns), key=lambda found: found.rank, default=None)
        if header is not None and not header.is_doubtful:
            return title, header
    raise no_header(path, ",".join(next(filter(any, next(iter(sheets.values()))))), columns)


def _sheets(path: Path, data: bytes, max_bytes: int) -> dict[str, list[list[str]]]:
    """Those that are not empty. A formula has the value that was saved with it."""
    sheets, failed = {}, []
    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).filelist) > max_bytes:
            raise ValueError(f"it unpacks to over {max_bytes / (1 << 30):g} GiB")
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and extensions that it drops
            closing(openpyxl.load_workbook(io.BytesIO(data), True, data_only=True)) as book,
        ):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs store a wrong size
                rows = [*sheet.iter_rows()]
                failed += [cell for row in rows for cell in row if cell.data_type == "e"]
                sheets[sheet.title] = [[*map(_shown, row)] for row in rows]
    except MemoryError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path} cannot be read as an Excel workbook: {error}") from None
    if failed:
        where = ", ".join(f"{cell.coordinate} is {cell.value}" for cell in failed[:5])
        warnings.warn(f"{path} has formulas that failed: {where}", stacklevel=2)
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}


def _shown(cell: Any) -> str:
    """A cell as text. The label 1.50 is stored as 1.5 with the format 0.00."""
    value = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if digits := _DIGITS_FORMAT.fullmatch(cell.number_format or ""):
        whole, decimals, percent = (len(part or "") for part in digits.groups())
        width = whole + decimals + bool(decimals) + percent
        return f"{value:0{width}.{decimals}{'%' if percent else 'f'}}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"  # as many digits as Excel has
