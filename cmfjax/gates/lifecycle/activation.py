"""`skill-gate`: change a skill's status. It becomes active only on passing gates of this file."""

from collections.abc import Collection, Mapping, Sequence

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath, finite_json, sha256_json
from cmfjax.cmf.genome import add_event
from cmfjax.cmf.kinds import kind_of
from cmfjax.cmf.kinds.lookup import is_key_first
from cmfjax.cmf.status import Status, requested, set_gated
from cmfjax.errors import CmfjaxError, InputError
from cmfjax.gates import table
from cmfjax.gates.fingerprint import Fingerprint
from cmfjax.gates.gate import Result, passed
from cmfjax.gates.uses import uses_in
from cmfjax.routing.descriptors import covers_key_first, is_routable, skills_hash

# These hold users' prompts, which stay out of the model file.
_PRIVATE_KEYS = (
    "rows",
    "misrouted",
    "near_threshold",
    "key_first_keys",
    "worse",
    "wrong_values",
    "by_label",
    "weak_labels",
    "by_field",
    "confusions",
)


class GateError(CmfjaxError):
    """A skill cannot become active, because a gate failed or is missing."""


def skill_gate(
    path: StrPath,
    skill_id: str,
    reports: Sequence[Json],
    status: str,
    *,
    allow_unmeasured: bool = False,
    allow_failed: bool = False,
    gate_sha256: str | None = None,
) -> Json:
    """Store gate `reports` in a skill's record and set its status, in one header append.

    Reports stored earlier count while their fingerprints hold, so after a refit only the two
    `route-eval` runs are needed again. Either override is written to the lineage, and so is
    `gate_sha256`: that of the reports' files or, by default, of the gate as it is stored.

    Raises:
        GateError: `status` is `active` and a gate failed or is missing. The file is unchanged.
    """
    recognised = [(report, table.recognise(report)) for report in reports]
    results = [result for _, result in recognised if result]
    foreign = [report for report, result in recognised if not result]
    overrides = {"allow_unmeasured": allow_unmeasured, "allow_failed": allow_failed}
    allowed = [flag for flag, given in overrides.items() if given]
    return set_status(path, skill_id, results, requested(status), allowed, foreign, gate_sha256)


def set_status(
    path: StrPath,
    skill_id: str,
    results: Sequence[Result],
    status: Status,
    allowed: Collection[str] = (),
    foreign: Sequence[Json] = (),
    gate_sha256: str | None = None,
) -> Json:
    """`skill_gate`, given results. `foreign` holds the reports of other tools."""
    file = cmf.open(path)
    record = file.skill(skill_id)
    if record.get("kind") is None:
        raise InputError(f"skill {skill_id!r} is a v1 record, which has no status and no gate")
    merged = table.stored(record) | _worst_of_each(results)
    gate = _to_store(record, merged, foreign)
    problems = _judge(file, record, merged, foreign) if status == Status.ACTIVE else {}
    for flag, found in problems.items():
        if flag not in allowed:
            raise GateError(f"{skill_id!r} stays {record.get('status')}: {'; '.join(found)}")
    detail = {
        "id": skill_id,
        "status_from": record.get("status"),
        "status_to": status.value,
        "gate_status": gate.get("status"),
        "gate_sha256": gate_sha256 or sha256_json(gate),
        "gate_sets": uses_in([*(result.report for result in results), *foreign]),
    } | problems
    if status == Status.ACTIVE:
        detail |= _caveats(merged)

    def edit(header: Json) -> None:
        if header != file.header:
            raise InputError(f"{path} changed while its gates were checked; run this again")
        set_gated(header["skills"][list(file.skills).index(skill_id)], status, gate)
        add_event(header, "skill_retired" if status == Status.RETIRED else "skill_gated", detail)

    appended = cmf.update_header(path, edit)
    after = cmf.open(path)
    return detail | {
        "file": str(path),
        "skill": skill_id,
        "gate_measured": gate.get("status") == "measured",
        "key_first": is_key_first(record),
        "gate_covers_key_first": covers_key_first(gate, skill_id),
        "auto_routable": is_routable(after.skill(skill_id)),
        "lineage_seq": after.header["lineage"][-1]["seq"],
        "old_len": appended.old_len,
        "new_len": appended.new_len,
        "calibration_stale": skills_hash(after.header) != skills_hash(file.header),
    }


def _worst_of_each(results: Sequence[Result]) -> dict[str, Result]:
    """Of two results of one gate, a failing one is never hidden by a passing one."""
    kept: dict[str, Result] = {}
    for result in results:
        if result.gate.name not in kept or kept[result.gate.name].passed:
            kept[result.gate.name] = result
    return kept


def _caveats(results: Mapping[str, Result]) -> Json:
    """What the lineage must say about an activation on these results."""
    overrides = {k: v for r in results.values() for k, v in r.gate.overrides(r.report).items()}
    unchecked = [name for name, r in results.items() if r.report.get("reuse_checked") is False]
    found = {"overrides": overrides, "reuse_unchecked": unchecked}
    return {key: value for key, value in found.items() if value}


def _public(report: Json) -> Json:
    return finite_json({key: value for key, value in report.items() if key not in _PRIVATE_KEYS})


def _to_store(record: Json, results: Mapping[str, Result], foreign: Sequence[Json]) -> Json:
    """The false-accept summary, where cortiq looks for it, and every report under `gates`."""
    reports = {name: _public(result.report) for name, result in results.items()}
    earlier = record["gate"] if isinstance(record.get("gate"), dict) else {}
    routing = reports.get(table.FALSE_ACCEPTS.name) or reports.get(table.RECALL.name)
    summary = routing or (_public(foreign[-1]) if foreign else earlier)
    if not kind_of(record).routed and table.G2.name in reports:
        summary = {"status": "measured"}
    return summary | {"gates": reports}


def _judge(
    file: cmf.CmfFile, record: Json, results: Mapping[str, Result], foreign: Sequence[Json]
) -> dict[str, list[str]]:
    """What stands in the way of activation, by the flag that overrides it."""
    current, unmeasured, failed = Fingerprint.of(file), [], []
    for gate in table.required(record):
        if (result := results.get(gate.name)) is None:
            unmeasured.append(
                f"{gate.name} is missing (pass the JSON of `{gate.command}` as --gate)"
            )
            continue
        if flaw := gate.flaw(result.report, record) or result.mismatch(current, record["id"]):
            unmeasured.append(f"{gate.name} {flaw}")
        if not result.passed and result.report.get("status") != "vacuous":
            failed.append(f"{gate.name} failed")
    failed += ["a gate failed" for report in foreign if "gate" in report and not passed(report)]
    found = {"allow_failed": failed, "allow_unmeasured": unmeasured}
    return {flag: problems for flag, problems in found.items() if problems}
