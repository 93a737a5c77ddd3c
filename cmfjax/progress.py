"""How long work tells its caller that it is advancing, without printing anything itself."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, /) -> None: ...


def silent(task: str, done: int, total: int, /) -> None:
    """The default: report to no one."""
