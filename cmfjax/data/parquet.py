"""Rows of a Parquet file, with each value as its writer saw it."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cmfjax.data.values import Number
from cmfjax.errors import InputError

_BYTES_A_VALUE, _BATCH_ROWS = 32, 4096
_EMPTY_FRACTION = re.compile(r"\.0+(?!\d)")


def read_parquet(path: Path, data: bytes, max_bytes: int) -> Iterator[tuple[int, Any]]:
    """A row's line is its number, from 1."""
    try:
        if _unpacks_to_over(data, max_bytes):
            raise ValueError(f"it unpacks to over {max_bytes / (1 << 30):g} GiB")
        table, padded = pq.ParquetFile(pa.BufferReader(data)).read(), dict[str, None]()
        columns = [
            _values(table[index].combine_chunks(), padded) for index in range(table.shape[1])
        ]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
    if twice := [name for name in table.column_names if table.column_names.count(name) > 1]:
        raise InputError(f'{path}: two columns are named "{twice[0]}"')
    if padded:
        warnings.warn(
            f"{path}: the keys {[*padded]!s:.200} are left out where they are null, as Parquet "
            "cannot tell null from absent; to keep them, store the column as JSON text",
            stacklevel=2,
        )
    rows = zip(*columns, strict=True)
    return enumerate((dict(zip(table.column_names, row, strict=True)) for row in rows), 1)


def _unpacks_to_over(data: bytes, limit: int) -> bool:
    """The metadata counts a repeated value once, so the rows are measured too, a few at a time."""
    metadata = pq.read_metadata(pa.BufferReader(data))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    sizes = [chunk.total_uncompressed_size for chunk in chunks]
    if max(sum(sizes), _BYTES_A_VALUE * sum(chunk.num_values for chunk in chunks)) > limit:
        return True
    coded = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    coded -= {c.path_in_schema for c in chunks if any("DELTA" in e for e in c.encodings)}
    file, total = pq.ParquetFile(pa.BufferReader(data), read_dictionary=[*coded]), 0
    # No value is larger than its chunk.
    rows = min(max(limit // max(sizes, default=1) // 4, 1), _BATCH_ROWS)
    for group in range(metadata.num_row_groups):
        for batch in file.iter_batches(rows, [group]):
            if (total := total + sum(map(_size, batch.columns))) > limit:
                return True
    return False


def _size(array: Any) -> int:
    if pa.types.is_dictionary(array.type) and not pa.types.is_primitive(array.type.value_type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_size, array.flatten()))
    return _size(array.values) if pa.types.is_nested(array.type) else array.nbytes


def _values(array: Any, padded: dict[str, None]) -> list[Any]:
    """As JSON would hold them. `padded` gains the keys that only some objects have."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _values(array.dictionary_decode(), padded)
    if pa.types.is_struct(kind):
        return _objects(array, padded)
    if pa.types.is_map(kind):
        pairs = pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type}))
        listed = _values(array.cast(pairs), {})
        return [
            None if own is None else {str(p["key"]): p.get("value") for p in own} for own in listed
        ]
    if pa.types.is_nested(kind):
        items, sizes = iter(_values(array.flatten(), padded)), pc.list_value_length(array)
        return [None if n is None else [next(items) for _ in range(n)] for n in sizes.to_pylist()]
    if pa.types.is_temporal(kind):
        unit = f" {kind.unit}" if pa.types.is_duration(kind) else ""
        return [text and _plain_time(text) + unit for text in array.cast(pa.string()).to_pylist()]
    if pa.types.is_floating(kind):
        # NumPy prints the fewest digits that give the value back at its own width.
        return [Number(x) if np.isfinite(x) else None for x in array.to_numpy(False)]
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        return [None if x is None else Number(x) for x in array.to_pylist()]
    return [*map(_plain, array.to_pylist())]


def _objects(array: Any, padded: dict[str, None]) -> list[Any]:
    """A column has one type, so each object is padded with the keys of all the others."""
    names, present = [field.name for field in array.type], array.is_valid().to_pylist()
    fields = {n: _values(part, padded) for n, part in zip(names, array.flatten(), strict=True)}
    always_null = {n for n, values in fields.items() if all(value is None for value in values)}
    if {"role", "from"}.isdisjoint(names):  # in a message, null and absent mean the same
        partly = (n for n in names if array.null_count < fields[n].count(None) < len(array))
        padded |= dict.fromkeys(partly)
    return [
        {n: own[row] for n, own in fields.items() if own[row] is not None or n in always_null}
        if present[row]
        else None
        for row in range(len(array))
    ]


def _plain_time(text: str) -> str:
    return _EMPTY_FRACTION.sub("", text).removesuffix(" 00:00:00")


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if value is None or isinstance(value, bool) else str(value)
