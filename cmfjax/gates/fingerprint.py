"""What a gate measured, as SHA-256 digests, so that its report cannot vouch for anything else."""

from collections.abc import Mapping
from dataclasses import dataclass

from cmfjax._io.files import Json, sha256_json
from cmfjax.cmf import CmfFile
from cmfjax.cmf.encoder import ENCODER, router_layer
from cmfjax.cmf.kinds import EXPERTS, kind_of
from cmfjax.cmf.kinds.labels import reads_encoder
from cmfjax.cmf.records import origin_field
from cmfjax.routing.descriptors import scored_classes, stored_descriptors


@dataclass(frozen=True)
class Fingerprint:
    trunk: str | None
    skills: Mapping[str, str]
    decision: str | None

    @classmethod
    def of(cls, file: CmfFile) -> "Fingerprint":
        skills = {name: _skill_digest(file, name) for name in file.skills}
        decision = decision_digest(file.header)
        if router_layer(file.header) == ENCODER:
            decision = sha256_json([decision, file.encoder_sha256])
        return cls(file.trunk_sha256, skills, decision)

    @classmethod
    def from_json(cls, stored: object) -> "Fingerprint | None":
        if not isinstance(stored, dict) or not isinstance(stored.get("skills"), dict):
            return None
        return cls(stored.get("trunk"), stored["skills"], stored.get("decision"))


def fingerprint(file: CmfFile) -> Json:
    return {"version": 1} | vars(Fingerprint.of(file))


def backbone_digest(file: CmfFile) -> str:
    """Of all that the backbone's lane runs: the trunk, and any experts grown on it."""
    grown = [
        [record, file.skill_sha256(name)]
        for name, record in file.skills.items()
        if kind_of(record) is EXPERTS
    ]
    return sha256_json([file.trunk_sha256, grown]) if grown else file.trunk_sha256


def _skill_digest(file: CmfFile, skill_id: str) -> str:
    tensors, record = file.skill_sha256(skill_id), file.skill(skill_id)
    kind = kind_of(record)
    digest = sha256_json([tensors, record[kind.field]]) if kind.field_is_weights else tensors
    digest = sha256_json([digest, file.encoder_sha256]) if reads_encoder(record) else digest
    # A stored system prompt changes a skill's answers as surely as its weights do.
    frame = origin_field(record, "frame")
    return digest if frame is None else sha256_json([digest, frame])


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
    for name in ("follow_ups", "earlier_turns"):
        if any(rules := [origin_field(skill, name) for skill in scored_classes(header)]):
            decision[name] = rules
    return sha256_json(decision)
