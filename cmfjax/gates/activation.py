"""`skill-gate`: change a skill's status. It becomes active only on passing gates of this file."""

from collections.abc import Sequence

from cmfjax import cmf
from cmfjax.cmf.genome import add_event
from cmfjax.errors import CmfjaxError, InputError
from cmfjax.files import Json, StrPath, finite_json, sha256_json
from cmfjax.gates.fingerprint import fingerprint, mismatch
from cmfjax.gates.uses import uses_in
from cmfjax.routing.descriptors import covers_key_first, is_routable, skills_hash

_G3 = ("g3_false_accepts", "g3_recall")
REQUIRED_GATES = {
    "ffn_replace": ("g1", "g2", *_G3, "quality"),
    "lora": ("g1", "g2", *_G3, "quality"),
    "lookup": ("g1", "g2", *_G3),
    "expert_append": ("g1", "g2"),
}
_COMMANDS = {
    "g1": "genome-verify",
    "g2": "logits-compare",
    "g3_false_accepts": "route-eval --expect backbone",
    "g3_recall": "route-eval --expect ID",
    "quality": "quality-eval",
}
# These hold users' prompts, which stay out of the model file.
_PRIVATE_KEYS = ("rows", "misrouted", "near_threshold", "key_first_keys", "worse")


class GateError(CmfjaxError):
    """A skill cannot become active, because a gate failed or is missing."""


def gate_name(report: Json) -> str | None:
    if "expect" in report:
        return "g3_false_accepts" if report["expect"] == "backbone" else "g3_recall"
    marks = {"prefix_bytes_equal": "g1", "g2_pass": "g2", "quality_of": "quality"}
    return next((name for key, name in marks.items() if key in report), None)


def passed(report: Json) -> bool:
    verdict = report["gate"] if isinstance(report.get("gate"), dict) else report
    return verdict.get("g2_pass", verdict.get("pass")) is True


def skill_gate(
    path: StrPath,
    skill_id: str,
    reports: Sequence[Json],
    status: str,
    *,
    allow_unmeasured: bool = False,
    allow_failed: bool = False,
) -> Json:
    """Store gate `reports` in a skill's record and set its status, in one header append.

    Reports stored earlier count while their fingerprints hold, so after a refit only the two
    `route-eval` runs are needed again. Either override is written to the lineage.

    Raises:
        GateError: `status` is `active` and a gate failed or is missing. The file is unchanged.
    """
    if status not in ("active", "quarantine", "retired"):
        raise InputError(f"unknown status {status!r}; choose active, quarantine or retired")
    file = cmf.open(path)
    record = file.skill(skill_id)
    if record.get("kind") is None:
        raise InputError(f"skill {skill_id!r} is a v1 record, which has no status and no gate")
    gate = _merge(record, reports)
    unmeasured, failed = _judge(file, record, gate["gates"]) if status == "active" else ([], [])
    failed += [
        "a gate failed" for r in reports if gate_name(r) is None and "gate" in r and not passed(r)
    ]
    if status == "active":
        if failed and not allow_failed:
            raise GateError(f"{skill_id!r} stays {record.get('status')}: {'; '.join(failed)}")
        if unmeasured and not allow_unmeasured:
            raise GateError(f"{skill_id!r} stays {record.get('status')}: {'; '.join(unmeasured)}")
    detail = {
        "id": skill_id,
        "status_from": record.get("status"),
        "status_to": status,
        "gate_status": gate.get("status"),
        "gate_sha256": sha256_json(gate),
        "gate_sets": uses_in(reports),
    }
    if status == "active":
        overrides = {"allow_unmeasured": unmeasured, "allow_failed": failed}
        detail |= {flag: problems for flag, problems in overrides.items() if problems}

    def edit(header: Json) -> None:
        if header != file.header:
            raise InputError(f"{path} changed while its gates were checked; run this again")
        header["skills"][list(file.skills).index(skill_id)] |= {"status": status, "gate": gate}
        add_event(header, "skill_retired" if status == "retired" else "skill_gated", detail)

    appended = cmf.update_header(path, edit)
    after = cmf.open(path)
    return detail | {
        "file": str(path),
        "skill": skill_id,
        "gate_measured": gate.get("status") == "measured",
        "key_first": (record.get("lookup") or {}).get("policy") == "key_first",
        "gate_covers_key_first": covers_key_first(gate, skill_id),
        "auto_routable": is_routable(after.skill(skill_id)),
        "lineage_seq": after.header["lineage"][-1]["seq"],
        "old_len": appended.old_len,
        "new_len": appended.new_len,
        "calibration_stale": skills_hash(after.header) != skills_hash(file.header),
    }


def _merge(record: Json, reports: Sequence[Json]) -> Json:
    """The false-accept summary, where cortiq looks for it, and every report under `gates`."""
    stored = record["gate"] if isinstance(record.get("gate"), dict) else {}
    gates = dict(stored["gates"]) if isinstance(stored.get("gates"), dict) else {}
    fresh: dict[str | None, Json] = {}
    for report in reports:
        name = gate_name(report)
        # Of two reports of one gate, a failing one is never hidden by a passing one.
        if name not in fresh or passed(fresh[name]):
            fresh[name] = finite_json({k: v for k, v in report.items() if k not in _PRIVATE_KEYS})
    gates |= {name: report for name, report in fresh.items() if name}
    summary = gates.get(_G3[0]) or gates.get(_G3[1]) or fresh.get(None) or stored
    if record["kind"] == "expert_append" and "g2" in gates:
        summary = {"status": "measured"}
    return summary | {"gates": gates}


def _judge(file: cmf.CmfFile, record: Json, gates: Json) -> tuple[list[str], list[str]]:
    """What is not measured, and what failed."""
    current, skill_id = fingerprint(file), record["id"]
    unmeasured, failed = [], []
    for name in REQUIRED_GATES[record["kind"]]:
        report = gates.get(name)
        if not isinstance(report, dict):
            unmeasured.append(f"{name} is missing (pass the JSON of `{_COMMANDS[name]}` as --gate)")
            continue
        flaw = _flaw(name, report, record) or mismatch(
            report.get("fingerprint"), current, skill_id, name in _G3
        )
        if flaw:
            unmeasured.append(f"{name} {flaw}")
        if not passed(report) and report.get("status") != "vacuous":
            failed.append(f"{name} failed")
    return unmeasured, failed


def _flaw(name: str, report: Json, record: Json) -> str | None:
    skill_id = record["id"]
    if name == "g2" and record["kind"] == "expert_append" and report.get("growth_b") != "all":
        return "did not run the new experts; dump with --growth all"
    if name in ("g1", "g2"):
        already = skill_id in (report.get("reference_skills") or [])
        return "used a reference file that already held the skill" if already else None
    if report.get("status") != "measured":
        return f"has the status {report.get('status')}, not measured"
    if report.get("quality_of", report.get("expect")) not in (skill_id, "backbone"):
        return "measured another skill"
    if name in _G3 and skill_id not in (report.get("candidates") or []):
        return "was measured while the skill could not win; pass --include-quarantine"
    key_first = (record.get("lookup") or {}).get("policy") == "key_first"
    if name in _G3 and key_first and not covers_key_first(report, skill_id):
        return "was measured without the key_first step"
    return None
