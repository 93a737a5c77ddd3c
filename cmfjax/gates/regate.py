"""Gating a file's skills again from its evidence sidecar, after one was retired or refitted."""

from collections.abc import Iterable, Mapping

from cmfjax import cmf
from cmfjax.errors import InputError
from cmfjax.files import Json, StrPath
from cmfjax.gates.activation import GateError, skill_gate
from cmfjax.gates.leakage import unused_gate_rows
from cmfjax.gates.route_eval import route_eval
from cmfjax.progress import Progress, silent
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import BACKBONE_CLASS, scored_classes, skills_hash
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.fit import evidence_for_refit, false_accept_bound, refit_router


def regate(path: StrPath, progress: Progress = silent) -> Json:
    """Refit the router if the set of skills changed, and rerun G3 for each active or stale skill.

    A skill that passes is active afterwards. One that fails goes to quarantine.
    """
    file = cmf.open(path)
    due = [
        s["id"]
        for s in scored_classes(file.header)
        if s.get("status") in ("active", "stale_regate")
    ]
    if not due or not file.header.get("router"):
        raise InputError(f"{path} has no routed skill that is active or stale")
    evidence = evidence_for_refit(file, [*due, BACKBONE_CLASS])
    for name in (*due, BACKBONE_CLASS):
        if not unused_gate_rows(evidence, name):
            raise InputError(
                f"the evidence holds no gate prompts for {name!r}; use route-eval and skill-gate"
            )
    refitted = int(file.header["router"]["skills_hash"], 16) != skills_hash(file.header)
    if refitted:
        refit_router(path, progress)
    lanes, bound = Lanes(path, include_quarantine=True), false_accept_bound(file.header)
    rows = unused_gate_rows(evidence, BACKBONE_CLASS)
    general = route_eval(lanes, rows, "backbone", false_accept_bound=bound, progress=progress)
    recalls = measure_recalls(lanes, evidence, due, progress)
    skills = {
        name: {"status": "active", "in_scope_recall": recall["in_scope_recall"]}
        for name, recall in recalls.items()
    }
    for name, reason in reactivate(path, general, recalls).items():
        skill_gate(path, name, [general, recalls[name]], "quarantine")
        skills[name] |= {"status": "quarantine", "reason": reason}
    return {
        "file": str(path),
        "refitted": refitted,
        "false_accept_upper95": general["false_accept_upper95"],
        "skills": skills,
        "pass": all(skill["status"] == "active" for skill in skills.values()),
    }


def measure_recalls(
    lanes: Lanes, evidence: Evidence, skills: Iterable[str], progress: Progress
) -> dict[str, Json]:
    """G3's recall for each of `skills` that has gate prompts in the evidence."""
    return {
        name: route_eval(lanes, rows, name, progress=progress)
        for name in skills
        if (rows := unused_gate_rows(evidence, name))
    }


def reactivate(path: StrPath, general: Json, recalls: Mapping[str, Json]) -> dict[str, str]:
    """Activate each skill on its new G3 reports. Returns why the others stay as they are."""
    refused = {}
    for name, recall in recalls.items():
        try:
            skill_gate(path, name, [general, recall], "active")
        except GateError as error:
            refused[name] = str(error).partition(": ")[2]
    return refused
