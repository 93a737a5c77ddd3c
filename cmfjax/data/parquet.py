"""Rows of a Parquet file."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cmfjax.data.values import Number
from cmfjax.errors import InputError


def read_parquet(path: Path, data: bytes, max_bytes: int) -> Iterator[tuple[int, Any]]:
    """A row's line is its number, from 1."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path}: Parquet needs `pip install 'cmfjax[parquet]'`") from None
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > max_bytes:
            raise ValueError(f"it unpacks to over {max_bytes / (1 << 30):g} GiB")
        rows = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
    return enumerate(({name: _as_json(item) for name, item in row.items()} for row in rows), 1)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        # A column has one type, so each object is padded with the keys of all the others.
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return Number(value) if math.isfinite(value) else None
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
