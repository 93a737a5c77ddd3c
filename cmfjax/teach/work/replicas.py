"""`teach` on several hosts. Each runs every stage, in a work folder of its own.

Host 0's folder is the only one that counts. The others start as copies of it, so after a crash all
hosts resume from one journal, wherever each had got to. Checkpoints are written once, for all.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax

from cmfjax._io import hosts
from cmfjax._io.files import Json, explain_os_errors, sha256_json
from cmfjax.errors import InputError
from cmfjax.teach.work.retraining import CHECKPOINTS
from cmfjax.teach.work.workspace import Workspace, open_workspace

_PREFIX = "host-"


@contextmanager
def open_replica(folder: Path, identity: str, keep: bool) -> Iterator[Workspace]:
    """`open_workspace` on host 0, and a copy of that folder on every other."""
    if len({*hosts.from_each(identity)}) > 1:
        raise InputError("the hosts differ in their settings, data, model or version of cmfjax")
    with ExitStack() as stack:
        with hosts.together():
            if hosts.is_leader():
                work = stack.enter_context(open_workspace(folder, identity, keep))
                if hosts.several():
                    (folder / CHECKPOINTS).mkdir(exist_ok=True)
        with hosts.together():
            if not hosts.is_leader():
                work = Workspace(folder / f"{_PREFIX}{jax.process_index()}", identity)
                if keep:  # or else host 0 removes it with the rest
                    stack.callback(shutil.rmtree, work.folder, ignore_errors=True)
                _copy(folder, work.folder)
        yield work


def _copy(folder: Path, replica: Path) -> None:
    if not (folder / CHECKPOINTS).is_dir():
        raise InputError(f"{folder} is not there; --out must be on a disk that all hosts share")

    def not_copied(parent: str, names: list[str]) -> list[str]:
        inside = (name for name in names if Path(parent, name).is_dir())
        return [name for name in inside if name == CHECKPOINTS or name.startswith(_PREFIX)]

    with explain_os_errors("work in", replica):
        shutil.rmtree(replica, ignore_errors=True)
        shutil.copytree(folder, replica, ignore=not_copied)
        (replica / CHECKPOINTS).symlink_to(Path("..", CHECKPOINTS))


def require_same_outcome(done: Json) -> None:
    """The gates ran on every host's copy at once, so they prove nothing unless the copies agree."""
    measured = [
        report.get("fingerprint") for report in done.get("gate", {}).get("gates", {}).values()
    ]
    if len({*hosts.from_each(sha256_json(measured))}) > 1:
        raise InputError(
            "the hosts made different skills or routers, so the gates prove nothing; "
            "use hosts with the same processors and libraries"
        )
