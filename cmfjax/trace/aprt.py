"""One APRT tensor: `APRT`, a u32 layer, a u32 element count, then that many little-endian f32."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from cmfjax._io.files import StrPath, explain_os_errors, publish
from cmfjax.errors import FormatError, InputError

_HEADER, _MAGIC = struct.Struct("<4sII"), b"APRT"
_WHOLE_MODEL = _MAX_COUNT = 0xFFFFFFFF
_BLOCK_BYTES = 1 << 24


class ShortHeaderError(FormatError):
    """The file ends inside its header."""


class BadMagicError(FormatError):
    """The file is not APRT."""


class BodyLengthError(FormatError):
    """The file is shorter than its element count requires."""


def _parse_header(header: bytes | bytearray, source: object) -> tuple[int | None, int]:
    if len(header) < _HEADER.size:
        raise ShortHeaderError(f"{source}: truncated header: {len(header)} bytes of {_HEADER.size}")
    magic, layer, count = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise BadMagicError(f"{source}: bad magic {magic!r}; an APRT file starts with {_MAGIC!r}")
    return None if layer == _WHOLE_MODEL else layer, count


def _check_body(count: int, size: int, source: object) -> None:
    if size < 4 * count:
        raise BodyLengthError(
            f"{source}: wrong body length: {count} values take {4 * count} bytes, and it has {size}"
        )


@dataclass(frozen=True)
class TensorFile:
    path: Path
    layer: int | None
    """None for a stage of the whole model."""
    count: int

    @classmethod
    def open(cls, path: StrPath) -> "TensorFile":
        """Read the header and check it against the file's size. No value is read."""
        with explain_os_errors("read", path), Path(path).open("rb") as stream:
            header, size = stream.read(_HEADER.size), Path(path).stat().st_size
        layer, count = _parse_header(header, path)
        _check_body(count, size - _HEADER.size, path)
        return cls(Path(path), layer, count)

    def read(self, start: int, count: int) -> np.ndarray:
        count = max(min(count, self.count - start), 0)  # trailing bytes are no values
        with explain_os_errors("read", self.path):
            return np.fromfile(self.path, "<f4", count, offset=_HEADER.size + 4 * start)

    def chunks(self, size: int) -> Iterator[np.ndarray]:
        return (self.read(start, size) for start in range(0, self.count, size))


def _take(stream: BinaryIO, size: int) -> bytearray:
    """In blocks, since a pipe gives short reads and a damaged count may ask for 16 GB."""
    data = bytearray()
    while len(data) < size and (block := stream.read(min(size - len(data), _BLOCK_BYTES))):
        data += block
    return data


def read_tensor(
    path: StrPath | bytes | bytearray | memoryview | BinaryIO,
) -> tuple[int | None, np.ndarray]:
    """The layer, None for the whole model, and the flat float32 values with their exact bits.

    `path` may also be bytes or a binary stream. Whatever follows the values is left unread.
    """
    if isinstance(path, str | os.PathLike):
        file = TensorFile.open(path)
        return file.layer, file.read(0, file.count)
    stream = io.BytesIO(path) if isinstance(path, bytes | bytearray | memoryview) else path
    layer, count = _parse_header(_take(stream, _HEADER.size), "the APRT data")
    body = _take(stream, 4 * count)
    _check_body(count, len(body), "the APRT data")
    return layer, np.frombuffer(body, "<f4")


def write_tensor(path: StrPath | BinaryIO, layer: int | None, values: ArrayLike) -> None:
    """Store `values` in row-major order. Float32 keeps its bits, NaN payloads included.

    `path` may also be a buffered binary stream, such as `io.BytesIO`, which is left open.
    """
    array = np.asarray(values)
    if layer is not None and not 0 <= layer <= _WHOLE_MODEL:
        raise InputError(f"the layer {layer} does not fit an APRT header")
    if array.size > _MAX_COUNT or np.iscomplexobj(array):
        raise InputError(f"an APRT file holds at most {_MAX_COUNT} real values")
    with publish(path) if isinstance(path, str | os.PathLike) else nullcontext(path) as stream:
        stream.write(_HEADER.pack(_MAGIC, _WHOLE_MODEL if layer is None else layer, array.size))
        stream.write(np.ascontiguousarray(array, "<f4").reshape(-1).data)
