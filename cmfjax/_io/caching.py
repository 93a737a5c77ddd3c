"""The store for what depends only on a backbone and its forward path. It holds only bytes."""

import sqlite3
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import diskcache

from cmfjax._io.files import explain_os_errors, private_folder
from cmfjax.errors import InputError

SIZE_LIMIT = 1 << 30
_Result = TypeVar("_Result")


class _Bytes(diskcache.Disk):
    """The library's own would unpickle any row that claims to be a pickle."""

    def store(self, value: bytes, read: bool, key: Any = None) -> tuple[int, int, None, bytes]:
        return 0, diskcache.core.MODE_RAW, None, _checksum(value) + value

    def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> bytes | None:
        is_intact = isinstance(value, bytes) and value[:4] == _checksum(value[4:])
        return value[4:] if is_intact else None

    def remove(self, file_path: Any) -> None:
        """No value has a file, so a row that names one must not get it deleted."""


def _checksum(value: bytes) -> bytes:
    return zlib.crc32(value).to_bytes(4)


def recall(folder: Path, keys: Sequence[str]) -> list[bytes | None]:
    """None for a value that is missing or damaged."""
    return _using(folder, lambda cache: [*map(cache.get, keys)])


def keep(folder: Path, values: Mapping[str, bytes]) -> None:
    def store(cache: diskcache.Cache) -> None:
        with cache.transact():
            for key, value in values.items():
                cache.set(key, value)

    _using(folder, store)


def _using(folder: Path, use: Callable[[diskcache.Cache], _Result]) -> _Result:
    def attempt() -> _Result:
        with diskcache.Cache(folder, disk=_Bytes, size_limit=SIZE_LIMIT) as cache:
            return use(cache)

    with explain_os_errors("use", folder):
        private_folder(folder)
        try:
            return attempt()
        except (sqlite3.Error, KeyError, TypeError, ValueError):
            for part in folder.glob(f"{diskcache.core.DBNAME}*"):
                part.unlink(missing_ok=True)
        try:
            return attempt()
        except sqlite3.Error as error:
            raise InputError(f"cannot use the cache in {folder}: {error}") from None
