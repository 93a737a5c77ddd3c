"""Replaying the training of a kept work folder, step by step, against its recorded digests."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from cmfjax import replay
from cmfjax._io.files import Json, StrPath, read_json, sha256_file, write_json
from cmfjax._io.progress import Progress, silent
from cmfjax.errors import FormatError, InputError
from cmfjax.model.loading import Loader
from cmfjax.model.packing import Example
from cmfjax.model.settings import Settings
from cmfjax.replay.loop import Verdict
from cmfjax.routing import Lanes
from cmfjax.skills.tuning.training import TAPE, Recipe, replay_skill_training
from cmfjax.teach.examples import general_examples
from cmfjax.teach.work.workspace import JOURNAL
from cmfjax.training import Bounds

CHECKPOINTS = "checkpoints"
_TASK, _VERSION = "task.json", 1


def describe_training(
    folder: Path, backbone: Lanes, recipe: Recipe, task: Sequence[Example]
) -> Json:
    """What the journal must hold for a replay. Large inputs are files, named with their hashes."""
    write_json(folder / _TASK, [[list(row.prompt), list(row.reply)] for row in task])
    model = os.path.relpath(backbone.file.path.resolve(), folder.resolve())
    return {
        "version": _VERSION,
        "backbone": model,
        "packed": backbone.settings.packed,
        "precision": backbone.settings.precision,
        "recipe": asdict(recipe) | {"layers": [recipe.layers.start, recipe.layers.stop]},
        "sha256": {
            name: sha256_file(folder / name) for name in (model, _TASK, f"{CHECKPOINTS}/{TAPE}")
        },
    }


def replay_training(work: StrPath, from_step: int = 0, progress: Progress = silent) -> Verdict:
    """Train again from the start, or from the checkpoint at `from_step`. Nothing is written."""
    folder = Path(work)
    done = _journaled_results(folder)
    if not (recorded := done.get("train", {}).get("replay")):
        raise InputError(f"{folder} holds no finished training from `teach --keep-work`")
    if recorded["version"] != _VERSION:
        raise FormatError(f"{folder} has replay version {recorded['version']}, not {_VERSION}")
    for name, digest in recorded["sha256"].items():
        if sha256_file(folder / name) != digest:
            raise InputError(f"{folder / name} has changed since the training was recorded")
    settings = recorded["recipe"]
    # JSON stores an infinite bound as null.
    bounds: Json = {
        name: math.inf if value is None else value for name, value in settings["bounds"].items()
    }
    typed = {"layers": range(*settings["layers"]), "bounds": Bounds(**bounds)}
    running = Settings.for_gates(recorded["packed"])
    running = replace(running, precision=recorded.get("precision", running.precision))
    return replay_skill_training(
        Loader(folder / recorded["backbone"], running).load(),
        [Example(*pair) for pair in read_json(folder / _TASK)],
        *general_examples(done["replies"]),
        Recipe(**settings | typed),
        folder / CHECKPOINTS,
        from_step,
        progress,
    )


def _journaled_results(folder: Path) -> Json:
    if not (folder / JOURNAL).is_file():
        raise InputError(f"{folder} has no {JOURNAL}; `teach --keep-work` leaves OUT.cmf.work")
    for run in replay.load(folder / JOURNAL).runs:
        checked = replay.verify(run)
        if (found := checked.mismatch) and len(checked.matched) < len(run.checkpoints):
            raise FormatError(
                f"{folder / JOURNAL} is damaged at superstep {found.superstep}: {found.message}"
            )
        if checked.state:
            return checked.state.context
    return {}
