"""One APRT file: `APRT`, a u32 layer, a u32 element count, then that many little-endian f32."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cmfjax.errors import FormatError, InputError
from cmfjax.files import StrPath, explain_os_errors, publish

_HEADER, _MAGIC = struct.Struct("<4sII"), b"APRT"
_WHOLE_MODEL = _MAX_COUNT = 0xFFFFFFFF


class ShortHeaderError(FormatError):
    """The file ends inside its header."""


class BadMagicError(FormatError):
    """The file is not APRT."""


class BodyLengthError(FormatError):
    """The file's size is not what its element count requires."""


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
        if len(header) < _HEADER.size:
            raise ShortHeaderError(f"{path}: truncated header: {size} bytes of {_HEADER.size}")
        magic, layer, count = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise BadMagicError(f"{path}: bad magic {magic!r}; an APRT file starts with {_MAGIC!r}")
        if size - _HEADER.size != 4 * count:
            raise BodyLengthError(
                f"{path}: wrong body length: {count} values take {4 * count} bytes, "
                f"and it has {size - _HEADER.size}"
            )
        return cls(Path(path), None if layer == _WHOLE_MODEL else layer, count)

    def read(self, start: int, count: int) -> np.ndarray:
        with explain_os_errors("read", self.path):
            return np.fromfile(self.path, "<f4", count, offset=_HEADER.size + 4 * start)

    def chunks(self, size: int) -> Iterator[np.ndarray]:
        return (self.read(start, size) for start in range(0, self.count, size))


def read_tensor(path: StrPath) -> tuple[int | None, np.ndarray]:
    """The layer, None for the whole model, and the flat float32 values with their exact bits."""
    file = TensorFile.open(path)
    return file.layer, file.read(0, file.count)


def write_tensor(path: StrPath, layer: int | None, values: ArrayLike) -> None:
    """Store `values` in row-major order. Float32 keeps its bits, NaN payloads included."""
    array = np.asarray(values)
    if layer is not None and not 0 <= layer <= _WHOLE_MODEL:
        raise InputError(f"the layer {layer} does not fit an APRT header")
    if array.size > _MAX_COUNT or np.iscomplexobj(array):
        raise InputError(f"an APRT file holds at most {_MAX_COUNT} real values")
    with publish(path) as stream:
        stream.write(_HEADER.pack(_MAGIC, _WHOLE_MODEL if layer is None else layer, array.size))
        stream.write(np.ascontiguousarray(array, "<f4").reshape(-1).data)
