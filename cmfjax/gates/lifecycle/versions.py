"""Swapping one version of a skill for another, and back. Each swap is one append.

The steps in between are tried on a copy, so the file never routes under a half-made router.
"""

import hashlib
import re
import shutil
from itertools import count
from pathlib import Path

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, publish_copy, sha256_json, staging
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf import jsontext
from cmfjax.cmf.envelope import Span
from cmfjax.cmf.genome import add_event
from cmfjax.cmf.status import Status, bring_back, restore, retire
from cmfjax.cmf.versions import first_version, predecessor
from cmfjax.errors import InputError
from cmfjax.gates.fingerprint import decision_digest
from cmfjax.gates.lifecycle.regate import regate
from cmfjax.gates.uses import recorded_uses
from cmfjax.model.encoder.stored import StoredEncoder
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import find_sidecar
from cmfjax.routing.fitting.fit import evidence_for_refit, refit_router

_MAX_STEM = 56


def current_version(file: cmf.CmfFile, skill_id: str) -> str:
    """The version that the router ranks, given the id of any version of the skill."""
    first = first_version(file, skill_id)
    ranked = [skill["id"] for skill in scored_classes(file.header)]
    for name in (skill_id, *ranked):
        if name in ranked and first_version(file, name) == first:
            return name
    raise InputError(f"{file.path}: the router ranks no version of {skill_id!r}")


def next_version(file: cmf.CmfFile, skill_id: str) -> str:
    stem = re.sub(r"-v[0-9]+$", "", skill_id)[:_MAX_STEM]
    return next(name for n in count(2) if (name := f"{stem}-v{n}") not in file.skills)


def append_version(path: StrPath, trial_path: StrPath, new_id: str) -> None:
    """Append the version that was fitted and gated in `trial_path`, a grown copy of `path`.

    If it is active there, it takes its predecessor's place. If not, routing stays as it is.
    """
    file, trial = cmf.open(path), cmf.open(trial_path)
    record, old_id = trial.skill(new_id), predecessor(trial, new_id)
    assert old_id is not None
    detail, span = {"id": new_id, "replaces": old_id}, file.parts[0].envelope.header

    def swap(header: Json) -> None:
        _adopt(header, trial.header)
        retire(_record(header, old_id))
        earlier = {"offset": span.offset, "length": span.length, "sha256": _sha256_at(file, span)}
        state = {"earlier_header": earlier, "routing_sha256": _routing_digest(header)}
        add_event(header, "skill_replaced", detail | state)

    def decline(header: Json) -> None:
        tried = trial.header["lineage"][len(file.header.get("lineage", [])) :]
        add_event(header, "replacement_failed", detail | {"gate_sets": dict(recorded_uses(tried))})

    # Even in quarantine a descriptor would compete with the old version's.
    unranked = {key: value for key, value in record.items() if key != "selection"}
    unranked["origin"] = {k: v for k, v in record["origin"].items() if k != "evidence"}
    own = [name for name in trial.tensors if name.startswith(f"skill.{new_id}.")]
    if "encoder" in trial.header and "encoder" not in file.header:
        StoredEncoder.of(trial).append_to(path)
    tensors = [cmf.Tensor(name, "f32", trial.dequantize(name)) for name in own]
    cmf.append_skill(path, unranked, tensors, swap if Status.ACTIVE.holds(record) else decline)


def rollback(path: StrPath, skill_id: str, progress: Progress = silent) -> Json:
    """Retire a skill's current version and restore the one that it replaced.

    If routing has not changed since the swap, the earlier router comes back bit for bit. Otherwise
    it is fitted and gated again from the sidecar, and unless `pass`, the file is left unchanged.
    """
    file = cmf.open(path)
    new_id = current_version(file, skill_id)
    if (old_id := predecessor(file, new_id)) is None:
        raise InputError(f"{path}: {new_id!r} replaced no skill, so there is nothing to restore")
    earlier = _header_before_swap(file, new_id)
    detail = {"restored": old_id, "retired": new_id, "refitted": earlier is None}
    report: Json = {"file": str(path), "pass": True}
    if earlier is None:
        trial, gated = _refit_on_copy(file, old_id, new_id, progress)
        report = gated | {"file": str(path)}

    def edit(header: Json) -> None:
        if header != file.header:
            raise InputError(f"{path} changed during the rollback; run this again")
        if earlier is None:
            _adopt(header, trial)
        else:
            _restore(header, earlier)
        retire(_record(header, new_id))
        add_event(header, "rollback", detail)

    if report["pass"]:
        cmf.update_header(path, edit)
    return report | detail


def _header_before_swap(file: cmf.CmfFile, new_id: str) -> Json | None:
    """Appends leave it in the file. None if routing changed since, or the file was rewritten."""
    for event in file.header.get("lineage", []):
        detail = event.get("detail") if event["event"] == "skill_replaced" else None
        if not isinstance(detail, dict) or detail.get("id") != new_id:
            continue
        place = detail["earlier_header"]
        span = Span(place["offset"], place["length"])
        found = (_routing_digest(file.header), _sha256_at(file, span))
        if found == (detail["routing_sha256"], place["sha256"]):
            return jsontext.loads(file.parts[0].span(span).tobytes(), "the earlier header")
    return None


def _refit_on_copy(
    file: cmf.CmfFile, old_id: str, new_id: str, progress: Progress
) -> tuple[Json, Json]:
    """The copy's header, and its `regate` report. A passing copy leaves its sidecar behind."""

    def exchange(header: Json) -> None:
        retire(_record(header, new_id))
        bring_back(_record(header, old_id))

    def copy_sidecar(source: cmf.CmfFile, folder: Path) -> None:
        sidecar = find_sidecar(source)
        assert sidecar is not None
        publish_copy(sidecar, folder)

    evidence_for_refit(file, [old_id])
    with staging(file.path) as staged:
        shutil.copyfile(file.path, staged)
        copy_sidecar(file, staged.parent)
        cmf.update_header(staged, exchange)
        refit_router(staged, progress, bring_back=[old_id])
        report, trial = regate(staged, progress), cmf.open(staged)
        if report["pass"]:
            copy_sidecar(trial, file.path.parent)
    return trial.header, report


def _sha256_at(file: cmf.CmfFile, span: Span) -> str:
    return hashlib.sha256(file.parts[0].span(span).data).hexdigest()


def _routing_digest(header: Json) -> str:
    statuses = [skill.get("status") for skill in scored_classes(header)]
    return sha256_json([decision_digest(header), statuses])


def _record(header: Json, skill_id: str) -> Json:
    return next(skill for skill in header["skills"] if skill["id"] == skill_id)


def _adopt(header: Json, trial: Json) -> None:
    header |= {key: trial[key] for key in ("skills", "router", "routing", "lineage")}


def _restore(header: Json, earlier: Json) -> None:
    """Each `origin` keeps naming the newest sidecar, which holds all that the earlier one did."""
    header |= {key: earlier[key] for key in ("router", "routing")}
    for skill in scored_classes(earlier):
        restore(_record(header, skill["id"]), skill)
