"""The tensor directory: fixed-size records followed by a pool of names."""

import struct
from collections.abc import Collection
from dataclasses import dataclass

from cmfjax.cmf import dtypes
from cmfjax.errors import FormatError

MAX_TENSORS = 1_000_000
MAX_NAME_BYTES = 1024
_MAX_RANK = 6
_ALIGNMENT = 64
_PREAMBLE = struct.Struct("<QQ")
_RECORD = struct.Struct("<IHBB6IQQQ")


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    hash: int


def is_trunk(name: str) -> bool:
    return not name.startswith(("skill.", "route."))


def place(end: int, nbytes: int) -> int:
    """Where a payload goes after `end`. Large ones start on a page, for the memory map."""
    alignment = 4096 if nbytes >= 16384 else _ALIGNMENT
    return end + -end % alignment


def pack(entries: Collection[Entry]) -> bytes:
    records, pool = bytearray(), bytearray()
    for entry in entries:
        name, rank = entry.name.encode(), len(entry.shape)
        if rank > _MAX_RANK or len(name) > MAX_NAME_BYTES:
            raise FormatError(f"tensor {entry.name[:80]}: too many dimensions, or too long a name")
        dims = entry.shape + (0,) * (_MAX_RANK - rank)
        kind = dtypes.NAMES.index(entry.dtype)
        records += _RECORD.pack(
            len(pool), len(name), kind, rank, *dims, entry.offset, entry.nbytes, entry.hash
        )
        pool += name
    return _PREAMBLE.pack(len(entries), _PREAMBLE.size + len(records)) + records + pool


def parse(data: memoryview, data_length: int) -> dict[str, Entry]:
    if len(data) < _PREAMBLE.size:
        raise FormatError("the directory is truncated")
    count, pool_offset = _PREAMBLE.unpack_from(data)
    if count > MAX_TENSORS:
        raise FormatError(f"the directory lists {count} tensors; the limit is {MAX_TENSORS}")
    records_end = _PREAMBLE.size + count * _RECORD.size
    if not records_end <= pool_offset <= len(data):
        raise FormatError(f"the directory's {count} records do not fit in it")
    pool = data[pool_offset:]
    entries: dict[str, Entry] = {}
    for index, record in enumerate(_RECORD.iter_unpack(data[_PREAMBLE.size : records_end])):
        start, length, kind, rank, *dims, offset, nbytes, digest = record
        if start + length > len(pool) or length > MAX_NAME_BYTES:
            raise FormatError(f"the name of tensor {index} is out of bounds")
        try:
            name = str(pool[start : start + length], "utf-8")
        except UnicodeDecodeError:
            raise FormatError(f"the name of tensor {index} is not UTF-8") from None
        if name in entries:
            raise FormatError(f"tensor {name} is listed twice")
        if kind >= len(dtypes.NAMES):
            raise FormatError(f"tensor {name} has the unknown dtype id {kind}")
        if rank > _MAX_RANK:
            raise FormatError(f"tensor {name} has {rank} dimensions; the limit is {_MAX_RANK}")
        entries[name] = Entry(name, dtypes.NAMES[kind], tuple(dims[:rank]), offset, nbytes, digest)
        _check_placement(entries[name], data_length)
    return entries


def _check_placement(entry: Entry, data_length: int) -> None:
    if entry.offset % _ALIGNMENT:
        raise FormatError(f"tensor {entry.name} is not aligned to {_ALIGNMENT} bytes")
    if entry.offset + entry.nbytes > data_length:
        raise FormatError(f"tensor {entry.name} runs past the data section")
    try:
        size = dtypes.payload_size(entry.dtype, entry.shape)
    except FormatError as error:
        raise FormatError(f"tensor {entry.name}: {error}") from None
    if entry.nbytes < size or (entry.nbytes > size and entry.dtype not in dtypes.VARIABLE_LENGTH):
        raise FormatError(
            f"tensor {entry.name} has {entry.nbytes} bytes, "
            f"but {entry.dtype} {list(entry.shape)} takes {size}"
        )
