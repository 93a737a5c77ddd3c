"""The work folder, whose journal lets a rerun pick up after a crash."""

import copy
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias

from cmfjax._io import hosts
from cmfjax._io.files import Json, exclusive, explain_os_errors, finite_json, private_folder
from cmfjax.errors import InputError
from cmfjax.replay import Plan, Runner

JOURNAL, RUN_ID = "journal.sqlite", "teach"
_MARKER = "cmfjax-work.lock"
_CHEAP_STAGES = {"convert", "preflight", "adopt"}

Stage: TypeAlias = Callable[[Json], Json]
"""From the results of earlier stages, by name, to its own."""


@dataclass(frozen=True)
class Workspace:
    folder: Path
    identity: str
    seconds: dict[str, float] = field(default_factory=dict)
    """For each finished stage, in this attempt or an earlier one."""

    def run(self, plan: Plan, stages: Mapping[str, Stage]) -> Json:
        """Every stage's result. A stage runs only if the journal has none for it."""
        tools = {name: partial(self._timed, name, stage) for name, stage in stages.items()}
        # An error is not journaled as the stage's result, so that a rerun tries the stage again.
        runner = Runner(self.folder / JOURNAL, tools, failures=())
        state = runner.run(plan, RUN_ID, {"identity": self.identity, "seconds": {}})
        assert state.failed is None, state.failed
        self.seconds.update(state.context["seconds"])
        return copy.deepcopy(state.context)  # the scheduler's own is frozen

    def retire(self) -> None:
        """Make the next run start afresh. Call this before taking a stage's files away."""
        (self.folder / _MARKER).write_text("")

    def _timed(self, name: str, stage: Stage, done: Json) -> Json:
        self.seconds.update(done["seconds"])
        start = time.monotonic()
        # These stages run no model, and are where one host may find that it lacks room.
        with hosts.together() if name in _CHEAP_STAGES else nullcontext():
            result = finite_json(stage(done))
        self.seconds[name] = round(time.monotonic() - start, 1)
        return {name: result, "seconds": self.seconds}


@contextmanager
def open_workspace(folder: Path, identity: str, keep: bool = False) -> Iterator[Workspace]:
    """Lock `folder`, emptying it first if it was made for another `identity`.

    The folder is removed on success, unless `keep`, and on bad input found early. Otherwise it
    stays for a rerun.
    """
    marker = folder / _MARKER
    if folder.exists() and not marker.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is in the way, and is not a cmfjax work folder; move it")
    with explain_os_errors("work in", folder):
        private_folder(folder)
        busy = f"{folder} is locked: another teach is writing this output"
        with ExitStack() as afterwards, marker.open("a+") as lock, exclusive(lock, busy):

            def remove() -> None:
                _empty(workspace)
                # On NFS a folder cannot go while its lock file is open.
                afterwards.callback(shutil.rmtree, folder, ignore_errors=True)

            workspace = Workspace(folder, identity)
            if marker.read_text() != identity:
                _empty(workspace)
                marker.write_text(identity)
            try:
                yield workspace
            except InputError:
                if workspace.seconds.keys() <= _CHEAP_STAGES:  # nothing costly has been done
                    remove()
                raise
            if not keep:
                remove()


def _empty(workspace: Workspace) -> None:
    """Leaves only a blank marker, so that a kill part way leaves a folder that is safe to reuse."""
    workspace.retire()
    for stale in set(workspace.folder.iterdir()) - {workspace.folder / _MARKER}:
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
