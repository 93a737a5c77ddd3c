"""Private files of JSON lines that only grow, and that a kill leaves readable."""

import json
import mmap
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from cmfjax._io.files import Json, explain_os_errors
from cmfjax.errors import FormatError

_WRITING = threading.Lock()


def append_line(path: Path, row: Json | None, durable: bool = False) -> None:
    """With no `row`, only show that one could be written. A `durable` one outlives a power cut."""
    line = b"" if row is None else json.dumps(row).encode() + b"\n"
    with explain_os_errors("write", path), open(path, "a+b", opener=_private) as stream:
        with _WRITING:
            size = stream.seek(0, os.SEEK_END)
            if size and os.pread(stream.fileno(), 1, size - 1) != b"\n":
                _end_last_line(stream)
            stream.write(line)
            stream.flush()
        if durable:
            os.fsync(stream.fileno())


def read_lines(path: Path) -> Iterator[tuple[int, Json]]:
    """Each row and its line. One that was cut short is passed over, with a warning."""
    with explain_os_errors("read", path), path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            if not (text := line.decode("utf-8-sig", "replace").strip()):
                continue
            if not text.startswith("{"):
                raise FormatError(f"{path} line {number} is no JSON object")
            try:
                yield number, json.loads(text)
            except ValueError:
                warnings.warn(f"{path} line {number} was cut short, and is not read", stacklevel=2)


def last_line_from(path: Path, start: bytes) -> bytes | None:
    """The last whole line that begins so."""
    with explain_os_errors("read", path), path.open("rb") as stream:
        if not os.fstat(stream.fileno()).st_size:
            return None
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            at = data.rfind(b"\n" + start) + 1
            end = data.find(b"\n", at)
            return data[at:end] if end > 0 and data[at : at + len(start)] == start else None


def _end_last_line(stream: IO[bytes]) -> None:
    """A row that a kill or a full disk cut short was never acknowledged, and is dropped."""
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.rfind(b"\n") + 1
        last = data[start:]
    try:
        json.loads(last)
    except ValueError:
        if last.startswith(b"{"):
            stream.truncate(start)
            return
    stream.write(b"\n")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
