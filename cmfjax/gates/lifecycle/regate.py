"""Gating a file's skills again from its evidence sidecar, after one was retired or refitted."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.kinds import EXPERTS, kind_of
from cmfjax.cmf.status import Status
from cmfjax.engine.paths import describe_path
from cmfjax.errors import InputError
from cmfjax.gates.gate import Result, Sample, Trial, gate_lanes, without_skills
from cmfjax.gates.leakage import require_gate_rows, unused_gate_rows
from cmfjax.gates.lifecycle.activation import GateError, set_status
from cmfjax.gates.table import FALSE_ACCEPTS, G2, RECALL, path_difference
from cmfjax.routing.descriptors import BACKBONE_CLASS, scored_classes, skills_hash
from cmfjax.routing.evidence import Evidence
from cmfjax.routing.fitting.fit import evidence_for_refit, false_accept_bound, refit_router


def regate(
    path: StrPath, progress: Progress = silent, *, rows: int | None = None, packed: bool = False
) -> Json:
    """Refit the router if the set of skills changed, and rerun G3 for each active or stale skill.

    G2 runs again too if it ran on another forward path than this one, with `rows` and `packed`.
    A skill that passes is active afterwards. One that fails goes to quarantine.
    """
    file = cmf.open(path)
    due = [
        s["id"]
        for s in scored_classes(file.header)
        if s.get("status") in (Status.ACTIVE, Status.STALE)
    ]
    if not due or not file.header.get("router"):
        raise InputError(f"{path} has no routed skill that is active or stale")
    evidence = evidence_for_refit(file, [*due, BACKBONE_CLASS])
    require_gate_rows(evidence, [*due, BACKBONE_CLASS])
    refitted = int(file.header["router"]["skills_hash"], 16) != skills_hash(file.header)
    if refitted:
        refit_router(path, progress)
    lanes = gate_lanes(path, include_quarantine=True, packed=packed)
    prompts = Sample(lanes, unused_gate_rows(evidence, BACKBONE_CLASS), progress=progress)
    # Grown experts run on the backbone's lane, and have a G2 of their own.
    reference = without_skills(lanes, [n for n, s in file.skills.items() if kind_of(s) is EXPERTS])
    trial = Trial(prompts, prompts, due[0], reference, false_accept_bound(file.header), rows=rows)
    general, recalls = FALSE_ACCEPTS.run(trial), measure_recalls(trial, evidence, due)
    here = describe_path(lanes.config, rows)
    proof = [G2.run(trial)] if any(path_difference(file.skill(n), here) for n in due) else []
    skills = {
        name: {"status": Status.ACTIVE.value, "in_scope_recall": recall.report["in_scope_recall"]}
        for name, recall in recalls.items()
    }
    refused = reactivate(path, [general, *proof], recalls)
    for name, reason in refused.items():
        set_status(path, name, [general, *proof, recalls[name]], Status.QUARANTINE)
        skills[name] |= {"status": Status.QUARANTINE.value, "reason": reason}
    return {
        "file": str(path),
        "refitted": refitted,
        "false_accept_upper95": general.report["false_accept_upper95"],
        "g2": proof[0].evidence if proof else None,
        "skills": skills,
        "pass": not refused,
    }


def measure_recalls(trial: Trial, evidence: Evidence, skills: Iterable[str]) -> dict[str, Result]:
    """G3's recall for each of `skills`, on its gate prompts in the evidence."""

    def recall(name: str) -> Result:
        own = replace(trial.own, rows=unused_gate_rows(evidence, name), file_sha256=None)
        return RECALL.run(replace(trial, skill=name, own=own))

    return {name: recall(name) for name in skills}


def reactivate(
    path: StrPath, shared: Sequence[Result], recalls: Mapping[str, Result]
) -> dict[str, str]:
    """Activate each skill on its new results. Returns why the others stay as they are."""
    refused = {}
    for name, recall in recalls.items():
        try:
            set_status(path, name, [*shared, recall], Status.ACTIVE)
        except GateError as error:
            refused[name] = str(error).partition(": ")[2]
    return refused
