"""How long work tells its caller that it is advancing, without printing anything itself."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, /) -> None: ...


class Task(str):
    """A task's name, with figures that a display may show beside it."""

    detail: str

    def __new__(cls, name: str, detail: str = "") -> "Task":
        task = super().__new__(cls, name)
        task.detail = detail
        return task


def silent(task: str, done: int, total: int, /) -> None:
    """The default: report to no one."""
