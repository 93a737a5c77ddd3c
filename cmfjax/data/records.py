"""A file's rows, whatever they hold: JSON, CSV, TSV, Excel, Parquet or plain text."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cmfjax._io.files import Json, StrPath, decode_text, explain_os_errors
from cmfjax.data.columns import Columns, known_names
from cmfjax.data.delimited import find_header, read_delimited
from cmfjax.data.traffic import as_prompt
from cmfjax.data.values import Number
from cmfjax.errors import InputError

MAX_BYTES = 1 << 30
_OTHER_TABLES = (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather")
_OTHER_ARCHIVES = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z")
_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')
# A byte order mark stands in the middle of files that were joined.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")


def read_records(path: StrPath, columns: Columns) -> Iterator[tuple[int, Any]]:
    """Each row of a file, with the line that it starts on."""
    path = Path(path)
    kind, content = open_records(path, columns)
    if isinstance(content, bytes):
        if kind == "parquet":
            if not find_spec("pyarrow"):
                raise InputError(f"{path}: Parquet needs `pip install 'cmfjax[parquet]'`")
            from cmfjax.data.parquet import read_parquet

            return read_parquet(path, content, MAX_BYTES)
        from cmfjax.data.workbooks import read_workbook  # openpyxl is slow to import

        return read_workbook(path, content, columns, MAX_BYTES)
    if kind == "delimited":
        return read_delimited(path, content, columns)
    if kind == "json":
        records = ((line, record, as_prompt(record)) for line, record in _read_json(path, content))
        return ((line, own) for line, record, own in records if own is not None or record is None)
    # Not splitlines, which also cuts at separators that a prompt may hold.
    return ((n, line.strip()) for n, line in enumerate(content.split("\n"), 1) if line.strip())


def open_records(path: Path, columns: Columns) -> tuple[str, bytes | str]:
    """`workbook` or `parquet` with its bytes; or `delimited`, `json` or `lines` with its text."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_TABLES:
        raise InputError(f"{path}: {suffix} files are not read; save it as CSV, .xlsx or JSONL")
    if suffix in _OTHER_ARCHIVES:
        raise InputError(f"{path}: {suffix} files are not read; unpack it first")
    if suffix in (".xlsx", ".xlsm", ".parquet"):
        return "parquet" if suffix == ".parquet" else "workbook", _contents(path)
    text = decode_text(_contents(path), path, columns.encoding)
    if not text.strip():
        return "lines", text
    if suffix in (".csv", ".tsv"):
        return "delimited", text
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_OBJECTS.match(text):
        return "json", text
    return "delimited" if _is_table(text, columns) else "lines", text


def _contents(path: Path) -> bytes:
    with explain_os_errors("read", path):
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(f"{path} has {size / (1 << 30):.1f} GiB, and the limit is 1 GiB")
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        try:
            with gzip.open(path) as stream:
                data = stream.read(MAX_BYTES + 1)
        except (EOFError, zlib.error) as error:
            raise InputError(f"{path} is damaged: {error}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} unpacks to over 1 GiB, which is the limit")
    return data


def _is_table(text: str, columns: Columns) -> bool:
    """Whatever the file's name: Excel saves tab-separated tables as .txt."""
    if (found := find_header(text, columns)) is None:
        return False
    header, delimiter = found
    if len(header.names) < 2:
        return False
    # Sentences have commas too, so a comma counts only between known names.
    return delimiter == "\t" or header.known > 1 or known_names(columns).issuperset(header.names)


def _object(pairs: list[tuple[str, Any]]) -> Json:
    found: Json = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise InputError(f"the key {key!r:.40} comes twice in one object")
    return found


# Numbers stay as written, so that the label 1.50 is not taught as 1.5. pandas writes NaN for none.
_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_object
)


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
        except InputError as error:
            raise InputError(f"{path} line {line}: {error}") from None
        except RecursionError:
            raise InputError(f"{path} line {line}: nested too deeply") from None
        yield line, value
