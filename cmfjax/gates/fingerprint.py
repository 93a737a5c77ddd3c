"""What a gate measured, as SHA-256 digests, so that its report cannot vouch for anything else."""

from cmfjax.cmf import CmfFile
from cmfjax.files import Json, sha256_json
from cmfjax.routing.descriptors import scored_classes, stored_descriptors


def fingerprint(file: CmfFile) -> Json:
    return {
        "version": 1,
        "trunk": file.trunk_sha256,
        "skills": {name: _skill_digest(file, name) for name in file.skills},
        "decision": decision_digest(file.header),
    }


def _skill_digest(file: CmfFile, skill_id: str) -> str:
    """An adapter's scales are in its record, and change its output as its tensors do."""
    tensors, adapter = file.skill_sha256(skill_id), file.skill(skill_id).get("lora")
    return sha256_json([tensors, adapter]) if adapter else tensors


def decision_digest(header: Json) -> str:
    decision = {
        "router": {k: v for k, v in (header.get("router") or {}).items() if k != "measured"},
        "calibration": header.get("routing"),
        "descriptors": stored_descriptors(header),
        "rules": [
            [skill.get("prompt_contract"), (skill.get("lookup") or {}).get("policy")]
            for skill in scored_classes(header)
        ],
    }
    return sha256_json(decision)


def mismatch(measured: object, current: Json, skill_id: str, with_router: bool) -> str | None:
    """Why a report with the fingerprint `measured` says nothing about this skill, if so."""
    if not isinstance(measured, dict) or not isinstance(measured.get("skills"), dict):
        return "has no fingerprint, so nothing ties it to this file"
    if measured.get("trunk") != current["trunk"]:
        return "was measured on another backbone"
    if measured["skills"].get(skill_id) != current["skills"][skill_id]:
        return f"was not measured on this version of {skill_id!r}"
    if with_router and measured.get("decision") != current["decision"]:
        return "was measured with another router"
    return None
