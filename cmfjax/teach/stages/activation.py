"""Storing the verdicts, and putting a skill that passed into service."""

import shutil

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.cmf.append import drop_drafts
from cmfjax.cmf.status import Status
from cmfjax.gates.lifecycle.activation import set_status
from cmfjax.gates.lifecycle.regate import reactivate
from cmfjax.gates.lifecycle.versions import append_version
from cmfjax.gates.table import FALSE_ACCEPTS, RECALL, read_all
from cmfjax.teach.report.verdicts import is_unchanged, verdicts
from cmfjax.teach.workshop import Workshop


def activate(shop: Workshop, measured: Json) -> Json:
    results = read_all(measured["gates"])
    earlier = {name: RECALL.read(r) for name, r in measured["earlier_skills"].items()}
    passed = all(result.passed for result in (*results.values(), *earlier.values()))
    status = Status.ACTIVE if passed else Status.QUARANTINE
    set_status(shop.candidate, shop.run.id, [*results.values()], status)
    if is_unchanged(results):
        # One that fails stays stale, and the report says so.
        reactivate(shop.candidate, [results[FALSE_ACCEPTS.name]], earlier)
    if shop.run.replace:
        shutil.copyfile(shop.sealed, shop.finished)
        append_version(shop.finished, shop.candidate, shop.run.id)
    else:
        drop_drafts(shop.candidate)
    skills = cmf.open(shop.finished).skills
    statuses = {name: skill.get("status") for name, skill in skills.items()}
    return {"status": status.value, "verdicts": verdicts(results, earlier), "skills": statuses}
