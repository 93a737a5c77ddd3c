"""Running two batches at once on a CPU.

One XLA program leaves cores idle between its matrix products. JAX queues each thread's programs
separately, so a second thread fills those gaps. The programs, and so the results, are the same.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count, islice
from typing import TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")

STREAMS = 2
_traces = count()


@jax.jit
def _settings_number() -> int:
    """Equal in two threads only if their settings are, since `jit` traces once for each."""
    return next(_traces)


def overlapped(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map(function, items)`, which reads up to `STREAMS` items ahead.

    Settings such as a mesh, a capture or a precision belong to one thread, so under any of them
    the work stays in the caller's.
    """
    items = iter(items)
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        yield from map(function, items)
        return
    first = deque(islice(items, 2))
    several = len(first) > 1
    # Popped, so that an item's memory is freed when its turn is over.
    items = chain((first.popleft() for _ in range(len(first))), items)
    pool = ThreadPoolExecutor(STREAMS)
    try:
        if several and _shares_settings(pool):
            yield from _in_order(pool, function, items)
        else:
            yield from map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _shares_settings(pool: ThreadPoolExecutor) -> bool:
    ours, theirs = jax.device_get((_settings_number(), pool.submit(_settings_number).result()))
    return bool(ours == theirs)


def _in_order(
    pool: ThreadPoolExecutor, function: Callable[[Item], Result], items: Iterator[Item]
) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(lambda item: jax.block_until_ready(function(item)), item))
        if len(pending) > STREAMS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
