"""Labelling a whole file. What no label skill takes gets no label, and nothing is generated."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, refuse_existing
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.kinds import LABELS, kind_of
from cmfjax.cmf.status import Status
from cmfjax.cmf.versions import current_id
from cmfjax.data.columns import USUAL, Columns
from cmfjax.data.conversations import Request, last_text
from cmfjax.data.reader import read
from cmfjax.data.writing import Table, check_suffix, write_table
from cmfjax.errors import InputError
from cmfjax.routing.lanes import Lanes
from cmfjax.routing.policy import Decision

_CHUNK = 256


def label_file(
    model: StrPath | Lanes,
    rows: StrPath,
    *,
    skill: str | None = None,
    decline: bool = True,
    out: StrPath | None = None,
    columns: Columns = USUAL,
    overwrite: bool = False,
    progress: Progress = silent,
) -> list[Json]:
    """A `label` and its `confidence` for each row of the file `rows`. Both are None if declined.

    A skill that gives several labels adds them as the list `labels`. If several skills could
    answer, `skill` says which did.

    Args:
        skill: The only one to answer. By default, any active label skill.
        decline: If false, every message gets the skill's likeliest label.
        out: Where to write the table again, with those as new columns.
    """
    lanes = model if isinstance(model, Lanes) else Lanes(model)
    skills = label_skills(lanes, skill)
    if not decline and len(skills) > 1:
        raise InputError(f"choose which skill must answer: {', '.join(skills)}")
    if out is not None:
        check_suffix(Path(out))
        refuse_existing(out, overwrite, [rows, lanes.file.path])
    if skills[0] not in lanes.policy.candidates:
        status = lanes.file.skill(skills[0]).get("status")
        warnings.warn(f"{skills[0]} has not passed its gates: it is {status}", stacklevel=2)
        lanes = lanes.with_quarantine
    if decline and skills[0] not in lanes.policy.candidates:
        raise InputError(f"the router does not rank {skills[0]}, so it can only run with --always")
    listed, found = read(rows, columns, answered=False, keep_blank=True).rows, list[Json]()
    for start in range(0, len(listed), _CHUNK):
        requests = [row.request for row in listed[start : start + _CHUNK]]
        decisions = lanes.decide(requests, "auto" if decline else skills[0])
        found += [
            label_of(lanes.file, skills, *pair) for pair in zip(requests, decisions, strict=True)
        ]
        progress("Labelling", len(found), len(listed))
    if out is not None:
        new = {name: [row[name] for row in found] for name in found[0] if name != "labels"}
        write_table(Table.read(Path(rows), columns, [row.line for row in listed]), new, Path(out))
    return found


def label_skills(lanes: Lanes, asked: str | None) -> list[str]:
    """The label skills that may answer."""
    file = lanes.file
    if asked is not None:
        asked = current_id(file, asked)
        if kind_of(file.skill(asked)) is not LABELS:
            raise InputError(f"{asked!r} is not a label skill, so its answers must be generated")
        return [asked]
    every = [name for name, record in file.skills.items() if kind_of(record) is LABELS]
    if active := [name for name in every if name in lanes.policy.candidates]:
        return active
    waiting = [name for name in every if not Status.RETIRED.holds(file.skill(name))]
    remedy = f"; to try one all the same, name it: {', '.join(waiting)}" if waiting else ""
    raise InputError(f"{file.path.name} has no active label skill{remedy}")


def label_of(
    file: cmf.CmfFile, skills: Sequence[str], request: Request, decision: Decision
) -> Json:
    choice = decision.choice if decision.skill in skills and last_text(request).strip() else None
    found: Json = {"label": choice and choice.label, "confidence": choice and choice.confidence}
    if any(file.skill(name)["labels"].get("separator") for name in skills):
        found["labels"] = choice and [
            *(choice.labels if choice.labels is not None else [choice.label])
        ]
    return found | ({"skill": choice and decision.skill} if len(skills) > 1 else {})
