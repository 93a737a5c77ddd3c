"""The store for what depends only on a backbone and its forward path."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import diskcache

from cmfjax._io.files import explain_os_errors

_SIZE_LIMIT = 1 << 30


@contextmanager
def open_cache(folder: Path) -> Iterator[diskcache.Cache]:
    with explain_os_errors("use", folder), diskcache.Cache(folder, size_limit=_SIZE_LIMIT) as cache:
        yield cache
