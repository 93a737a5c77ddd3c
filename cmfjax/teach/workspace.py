"""The work folder: stages that are done once, so that a rerun picks up after a crash."""

import fcntl
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cmfjax.errors import InputError, LockedError
from cmfjax.files import Json, explain_os_errors, read_json_object, write_json

_MARKER = "cmfjax-work.lock"


@dataclass(frozen=True)
class Workspace:
    folder: Path
    seconds: dict[str, float]

    def stage(self, name: str, work: Callable[[], Json]) -> Json:
        """The result of `work`, which runs only if no earlier attempt finished it."""
        record = self.folder / f"{name}.json"
        if not record.exists():
            start = time.monotonic()
            write_json(record, {"result": work(), "seconds": round(time.monotonic() - start, 1)})
        stored = read_json_object(record)
        self.seconds[name] = stored["seconds"]
        return stored["result"]


@contextmanager
def open_workspace(folder: Path, identity: str) -> Iterator[Workspace]:
    """Lock `folder`, emptying it first if it was made for another `identity`.

    The folder is removed on success, and on bad input found early. Otherwise it stays for a rerun.
    """
    marker = folder / _MARKER
    if folder.exists() and not marker.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is in the way, and is not a cmfjax work folder; move it")
    with explain_os_errors("work in", folder):
        folder.mkdir(exist_ok=True)
        with marker.open("a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LockedError(
                    f"{folder} is locked: another teach is writing this output"
                ) from None
            if marker.read_text() != identity:
                for stale in set(folder.iterdir()) - {marker}:
                    shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
                lock.truncate(0)
                lock.write(identity)
                lock.flush()
            workspace = Workspace(folder, {})
            try:
                yield workspace
            except InputError:
                if len(workspace.seconds) <= 1:  # nothing costly has been done
                    shutil.rmtree(folder)
                raise
            shutil.rmtree(folder)
