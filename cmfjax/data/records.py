"""A file's rows, whatever they hold: JSONL, a JSON array, CSV, TSV or plain text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cmfjax.data.columns import Columns, known_names
from cmfjax.data.delimited import find_header, read_delimited
from cmfjax.errors import InputError
from cmfjax.files import StrPath, explain_os_errors, read_text


class Number(str):
    """A JSON number, as it was written."""


_MAX_BYTES = 1 << 30
_BINARY_TABLES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow")
_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')
# A byte order mark stands in the middle of files that were joined.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")
# Numbers stay as written, so that the label 1.50 is not taught as 1.5. pandas writes NaN for none.
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)


def with_numbers(value: Any) -> Any:
    """A part of a row with its numbers as numbers, for where it is data and not text."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(with_numbers, value)]
    return json.loads(value) if isinstance(value, Number) else value


def read_records(path: StrPath, columns: Columns) -> Iterator[tuple[int, Any]]:
    """Each row of a file, with the line that it starts on."""
    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix in _BINARY_TABLES:
        raise InputError(f"{path}: {suffix} files are not read; save it as CSV or JSONL")
    with explain_os_errors("read", path):
        if (size := path.stat().st_size) > _MAX_BYTES:
            raise InputError(f"{path} has {size / (1 << 30):.1f} GiB, and the limit is 1 GiB")
    text = read_text(path, columns.encoding)
    if not text.strip():
        return iter(())
    if suffix in (".csv", ".tsv"):
        return read_delimited(path, text, columns)
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_OBJECTS.match(text):
        return _read_json(path, text)
    if _is_table(text, columns):
        return read_delimited(path, text, columns)
    # Not splitlines, which also cuts at separators that a prompt may hold.
    return ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _is_table(text: str, columns: Columns) -> bool:
    """Whatever the file's name: Excel saves tab-separated tables as .txt."""
    header = find_header(text, columns)
    if header is None or len(header.names) < 2:
        return False
    # Sentences have commas too, so a comma counts only between known names.
    return header.delimiter == "\t" or known_names(columns).issuperset(header.names)


def _read_json(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Values one after another, each on any number of lines, or the items of one array."""
    end = 0
    if text.lstrip().startswith("["):
        end, text = text.index("[") + 1, text.rstrip()
        if not text.endswith("]"):
            raise InputError(f"{path}: not valid JSON: the array that it opens is never closed")
        text = text[:-1]
    line, counted = 1, 0
    while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"at line {error.lineno}, column {error.colno}"
            raise InputError(f"{path} line {line}: not valid JSON: {error.msg} ({where})") from None
        except RecursionError:
            raise InputError(f"{path} line {line}: nested too deeply") from None
        yield line, value
