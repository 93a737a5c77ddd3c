"""Agreeing between the processes of `jax.distributed`, which all run the same program.

Every host must make these calls in the same order. With one process they cost nothing.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from cmfjax.errors import CmfjaxError, InputError

Value = TypeVar("Value")


def several() -> bool:
    return jax.process_count() > 1


def is_leader() -> bool:
    """Whether this is host 0, which alone writes what is kept."""
    return jax.process_index() == 0


def from_each(value: Value) -> list[Value]:
    """Every host's `value`, which travels as JSON. It waits for them all."""
    if not several():
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(np.pad(data, (0, sizes.max() - len(data))))
    return [json.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def from_leader(value: Value) -> Value:
    return from_each(value if is_leader() else None)[0]  # type: ignore[return-value]


@contextmanager
def together() -> Iterator[None]:
    """All hosts leave the block at once, and bad input on any of them raises on all.

    The block may not compute on the mesh, since a host that fails would leave the others waiting.
    """
    try:
        yield
    except (CmfjaxError, OSError) as error:
        from_each(str(error))
        raise
    for host, message in enumerate(from_each(None)):
        if message is not None:
            raise InputError(f"on host {host}: {message}")
