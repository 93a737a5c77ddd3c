"""Results go to standard output, and everything else to standard error."""

import json
import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from cmfjax._io.files import finite_json
from cmfjax._io.progress import Progress

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_SECONDS = 20


def printable(text: str) -> str:
    """`text` with terminal control codes spelled out, so that they are shown and not obeyed."""
    return _CONTROL_CODES.sub(lambda code: f"\\x{ord(code[0]):02x}", text)


def say(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    shown = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    print(shown, end=end, flush=True)


def note(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    print(json.dumps(finite_json(value), indent=2), flush=True)


def fail(message: str) -> NoReturn:
    """A gate failed or a difference was found."""
    note(message)
    raise typer.Exit(1)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Bars on a terminal; elsewhere, an occasional line."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[detail]}", markup=False),
    )
    with progress.Progress(
        "{task.description}", *columns, console=Console(stderr=True), redirect_stdout=False
    ) as bars:

        def update(task: str, done: int, total: int) -> None:
            latest = bars.tasks[-1] if bars.tasks else None
            running = latest is not None and latest.description == task and not latest.finished
            bars.update(
                latest.id if latest and running else bars.add_task(task, total=total, detail=""),
                completed=done,
                detail=getattr(task, "detail", ""),
            )

        yield update


def _progress_lines() -> Progress:
    last_line = time.monotonic()
    began: dict[str, tuple[float, int]] = {}
    reached: dict[str, int] = {}

    def update(task: str, done: int, total: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        if done < reached.get(task, math.inf):  # a new task, or another of the same name
            began[task] = now, done
        reached[task] = done
        if now - last_line > _LOG_SECONDS:
            last_line, (start, first) = now, began[task]
            parts = [f"{task}: {done}/{total}", getattr(task, "detail", "")]
            if first < done < total:
                parts.append(f"{(now - start) * (total - done) / (done - first) / 60:.1f} min left")
            note(", ".join(filter(None, parts)))

    return update
