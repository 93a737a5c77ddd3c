"""The sidecar that lets a taught file be refitted and gated again.

It holds users' prompts, so it is a separate file: the model can ship without it. Its name ends in
the start of its SHA-256, which each skill's `origin` records in full.
"""

import hashlib
import io
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from cmfjax._io.files import Json, publish, read_bytes, sha256_file
from cmfjax.cmf import CmfFile
from cmfjax.data import Row
from cmfjax.errors import FormatError

_VERSION = 2
BESIDES_CLASS = "@besides"
"""Chit-chat and built-in prompts, which the router leaves alone besides the general ones."""


def near_miss_class(skill_id: str) -> str:
    """The name under which a skill's near misses are kept. No skill's id has a dot."""
    return f"{skill_id}.near_miss"


def variants_class(name: str) -> str:
    """Where the variants of a class's prompts are kept, each under its original's digest."""
    return f"{name}.variants"


def quoted_class(skill_id: str) -> str:
    """Likewise a skill's prompts inside other requests, which belong to the backbone."""
    return f"{skill_id}.quoted"


@dataclass(frozen=True)
class ClassEvidence:
    """What is kept for one skill, for its near misses, or for the backbone's general prompts."""

    phi: np.ndarray
    phi_digests: list[str]
    """The digest of the prompt behind each row of `phi`."""
    used_digests: list[str] = field(default_factory=list)
    """Prompts that training saw. Together with `phi_digests`, what no gate may use."""
    gate_rows: list[Row] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)
    """The digests of general prompts that a label skill turns away itself."""
    lesson: Json | None = None
    """A skill's examples and settings, from which `improve` makes its next version."""


@dataclass(frozen=True)
class Evidence:
    classes: dict[str, ClassEvidence]

    @property
    def used(self) -> set[str]:
        """All but chit-chat: any log of traffic holds a "hello", and is no less new for it."""
        fitted = (kept.phi_digests for name, kept in self.classes.items() if name != BESIDES_CLASS)
        return set().union(*fitted, *(kept.used_digests for kept in self.classes.values()))

    def save_beside(self, model: Path) -> Json:
        """Write the sidecar and return the reference to store in each skill's `origin`."""
        manifest = {
            "version": _VERSION,
            "classes": [
                {
                    "id": name,
                    "phi_digests": kept.phi_digests,
                    "used_digests": kept.used_digests,
                    "declined": kept.declined,
                    "lesson": kept.lesson,
                    "gate_rows": [
                        asdict(row) | {"file": Path(row.file).name} for row in kept.gate_rows
                    ],
                }
                for name, kept in self.classes.items()
            ],
        }
        arrays = {f"phi_{index}": kept.phi for index, kept in enumerate(self.classes.values())}
        arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        digest = hashlib.sha256(buffer.getbuffer()).hexdigest()
        with publish(model.with_name(model.stem + _suffix(digest))) as stream:
            stream.write(buffer.getbuffer())
        return {"version": _VERSION, "sha256": digest}

    @classmethod
    def of(cls, file: CmfFile) -> "Evidence | None":
        """The evidence that `file` refers to; None if it refers to none or none lies beside it."""
        path = find_sidecar(file)
        if path is None:
            return None
        data = read_bytes(path)
        if hashlib.sha256(data).hexdigest() != recorded_digest(file.header):
            raise FormatError(
                f"{path} was changed or damaged: its SHA-256 is not what {file.path} records"
            )
        try:
            with np.load(io.BytesIO(data)) as arrays:
                manifest = json.loads(arrays["manifest"].tobytes())
                if manifest["version"] not in (1, _VERSION):
                    raise ValueError(f"it has version {manifest['version']}; upgrade cmfjax")
                return cls(
                    {
                        kept["id"]: ClassEvidence(
                            arrays[f"phi_{index}"],
                            kept["phi_digests"],
                            kept["used_digests"],
                            [Row(**row) for row in kept["gate_rows"]],
                            kept.get("declined", []),
                            kept.get("lesson"),
                        )
                        for index, kept in enumerate(manifest["classes"])
                    }
                )
        except (KeyError, TypeError, ValueError, OSError) as error:
            raise FormatError(f"cannot read the evidence in {path}: {error}") from None


def _suffix(digest: str) -> str:
    return f".{digest[:8]}.evidence.npz"


def recorded_digest(header: Json) -> str | None:
    for skill in reversed(header.get("skills", [])):
        origin = skill.get("origin")
        reference = origin.get("evidence") if isinstance(origin, dict) else None
        digest = reference.get("sha256") if isinstance(reference, dict) else None
        if isinstance(digest, str) and re.fullmatch("[0-9a-f]{64}", digest):
            return digest
    return None


def find_sidecar(file: CmfFile) -> Path | None:
    """Found by digest and not by name, so that renaming or copying the model keeps the link."""
    digest = recorded_digest(file.header)
    if digest is None:
        return None
    folders = dict.fromkeys([file.path.parent, file.path.resolve().parent])
    found = [path for folder in folders for path in sorted(folder.glob("*" + _suffix(digest)))]
    intact = (path for path in found if len(found) == 1 or sha256_file(path) == digest)
    return next(intact, found[0] if found else None)
