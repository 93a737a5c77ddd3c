"""Gating a file's skills again from its evidence sidecar, after one was retired or refitted."""

from cmfjax import cmf
from cmfjax.errors import InputError
from cmfjax.files import Json, StrPath
from cmfjax.gates.activation import GateError, skill_gate
from cmfjax.gates.route_eval import route_eval
from cmfjax.progress import Progress, silent
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import BACKBONE_CLASS, scored_classes, skills_hash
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
        if not evidence.classes[name].gate_rows:
            raise InputError(
                f"the evidence holds no gate prompts for {name!r}; use route-eval and skill-gate"
            )
    refitted = int(file.header["router"]["skills_hash"], 16) != skills_hash(file.header)
    if refitted:
        refit_router(path, progress)
    lanes, bound = Lanes(path, include_quarantine=True), false_accept_bound(file.header)

    def measure(name: str, expect: str) -> Json:
        rows = evidence.classes[name].gate_rows
        return route_eval(lanes, rows, expect, false_accept_bound=bound, progress=progress)

    general, skills = measure(BACKBONE_CLASS, "backbone"), {}
    for name in due:
        reports = [general, measure(name, name)]
        skills[name] = {"status": "active", "in_scope_recall": reports[1]["in_scope_recall"]}
        try:
            skill_gate(path, name, reports, "active")
        except GateError as error:
            skill_gate(path, name, reports, "quarantine")
            skills[name] |= {"status": "quarantine", "reason": str(error).partition(": ")[2]}
    return {
        "file": str(path),
        "refitted": refitted,
        "false_accept_upper95": general["false_accept_upper95"],
        "skills": skills,
        "pass": all(skill["status"] == "active" for skill in skills.values()),
    }
