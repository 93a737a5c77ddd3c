"""Descriptors: an affine subspace for each class of prompts, and how a header stores them."""

import base64
import binascii
import struct
from dataclasses import dataclass

import numpy as np

from cmfjax._io.files import Json
from cmfjax.cmf import hash64
from cmfjax.cmf.jsontext import short_float32
from cmfjax.cmf.status import Status
from cmfjax.errors import FormatError

BACKBONE_CLASS = "@backbone"


@dataclass(frozen=True)
class Descriptor:
    mean: np.ndarray
    basis: np.ndarray
    """`[rank, H]`, with orthonormal rows if cortiq fitted it. Ours are shorter."""
    err_mean: float = 0.0
    err_std: float = 1.0

    def errors(self, phi: np.ndarray) -> np.ndarray:
        """Squared distance of each row of `phi` from the subspace."""
        residual = phi - self.mean
        return np.square(residual).sum(1) - np.square(residual @ self.basis.T).sum(1)

    def to_json(self, phi_layer: int) -> Json:
        return {
            "metric": "mse_unit",
            "phi_layer": phi_layer,
            "mean": base64.b64encode(self.mean.astype("<f2").tobytes()).decode(),
            "basis": base64.b64encode(self.basis.astype("<f2").tobytes()).decode(),
            "rank": len(self.basis),
            "err_mean": short_float32(self.err_mean),
            "err_std": short_float32(self.err_std),
        }

    @classmethod
    def from_json(cls, stored: Json, hidden: int) -> "Descriptor":
        mean, basis = (
            _floats(stored, "mean", hidden),
            _floats(stored, "basis", stored["rank"] * hidden),
        )
        err_mean, err_std = stored.get("err_mean"), stored.get("err_std")
        return cls(
            mean, basis.reshape(-1, hidden), err_mean or 0.0, 1.0 if err_std is None else err_std
        )


def _floats(stored: Json, key: str, count: int) -> np.ndarray:
    try:
        data = base64.b64decode(stored[key], validate=True)
    except (binascii.Error, ValueError):
        raise FormatError(f"its {key} is not base64") from None
    if len(data) != 2 * count:
        raise FormatError(f"its {key} has {len(data) // 2} values, not {count}")
    values = np.frombuffer(data, "<f2").astype(np.float32)
    if not np.isfinite(values).all():
        raise FormatError(f"its {key} holds NaN or infinity")
    return values


def scored_classes(header: Json) -> list[Json]:
    """The records that take part in the ranking, in the order of their rows."""
    scored = [
        skill
        for skill in header.get("skills", [])
        if skill.get("kind") and skill.get("selection") and not Status.RETIRED.holds(skill)
    ]
    return sorted(scored, key=lambda skill: skill["id"])


def is_routable(skill: Json) -> bool:
    gate = skill.get("gate")
    measured = isinstance(gate, dict) and gate.get("status") == "measured"
    return bool(skill.get("selection")) and Status.ACTIVE.holds(skill) and measured


def stored_descriptors(header: Json) -> dict[str, Json]:
    """By class, the backbone first."""
    base = {BACKBONE_CLASS: header["router"]["base"]} if header.get("router") else {}
    return base | {skill["id"]: skill["selection"] for skill in scored_classes(header)}


def skills_hash(header: Json) -> int:
    """Ties a calibration to the descriptors that it was made for."""
    text = b"cmf-skills-v2\0" + (b"" if header.get("router") else b"\0")
    for name, stored in stored_descriptors(header).items():
        text += f"{name}\0{stored['metric']}\0".encode()
        text += struct.pack("<QQ", stored["phi_layer"], stored["rank"])
        text += f"{stored['mean']}\0{stored['basis']}\0".encode()
        for value in (stored.get("err_mean"), stored.get("err_std")):
            with np.errstate(over="ignore"):
                text += b"\0" if value is None else b"\1" + np.float32(value).tobytes()
        text += b"\x1e"
    return hash64(text)


def legacy_classes(header: Json) -> list[Json]:
    """The records that compete in a file with no `router`."""
    skills = [] if header.get("router") else header.get("skills", [])
    return [skill for skill in skills if skill.get("selection") and not skill.get("kind")]


def covers_key_first(gate: object, skill_id: str) -> bool:
    """Whether a `route-eval` report counted the requests that this table takes by key."""
    if not isinstance(gate, dict) or gate.get("status") != "measured":
        return False
    return gate.get("key_first_step") is True and skill_id in (gate.get("key_first_records") or [])
