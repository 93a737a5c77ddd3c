"""A file's routing policy: its router, when that must not be used, and decisions in words."""

import math
from dataclasses import dataclass

import numpy as np

from cmfjax._io.files import Json, finite_json
from cmfjax.cmf import CmfFile
from cmfjax.cmf.encoder import phi_width, router_layer
from cmfjax.errors import FormatError
from cmfjax.routing.decision import Outcome, Router, decide_all
from cmfjax.routing.descriptors import (
    Descriptor,
    is_routable,
    legacy_classes,
    scored_classes,
    skills_hash,
    stored_descriptors,
)
from cmfjax.routing.labels.skill import Choice
from cmfjax.routing.lookup.table import Hit

_REASONS = {
    Outcome.DEGENERATE: "degenerate φ: the prompt is empty or its hidden state is not finite",
    Outcome.NO_ROUTABLE_SKILL: "no routable skill",
    Outcome.BACKBONE_NEAREST: "backbone is the nearest class",
    Outcome.NOT_ROUTABLE: "the nearest class, {winner}, is not routable",
    Outcome.NOVEL: "novel input: too unlike the prompts of {winner}",
    Outcome.MARGIN_NOT_BEATEN: "margin not beaten by {winner}",
    Outcome.ACCEPTED: "{winner} beats the backbone by the margin",
}


@dataclass(frozen=True)
class Consultation:
    """A lookup table's part in a decision."""

    record: str
    decided_by: str
    mode: str
    hit: Hit | None

    def to_json(self) -> Json:
        chosen = {
            "lookup_mode": self.mode,
            "decided_target": self.record,
            "decided_by": self.decided_by,
        }
        return (
            chosen | {"lookup_hit": self.hit is not None} | (self.hit.to_json() if self.hit else {})
        )


@dataclass(frozen=True)
class Decision:
    """Where one request goes. Scores are NaN when the router did not run."""

    skill: str | None
    """None for the backbone. A skill's name is never mistaken for it."""
    reason: str
    novelty: float = math.nan
    e_base: float = math.nan
    e_skill: float = math.nan
    """The error of the nearest skill, even if it lost."""
    lookup: Consultation | None = None
    choice: Choice | None = None
    """A label skill's finding. If the skill declined, `skill` is None and this says why."""
    pinned: bool = False
    """Whether the caller chose the lane."""
    nearest: str | None = None
    """The skill whose prompts it is more like than general ones, even if that did not take it."""

    @property
    def picked(self) -> str | None:
        """Like `skill`, but a table counts even when it had no answer and the backbone ran."""
        return self.lookup.record if self.lookup else self.skill

    @property
    def decided_by(self) -> str | None:
        return self.lookup.decided_by if self.lookup else None

    @property
    def target(self) -> str:
        return "backbone" if self.skill is None else self.skill

    @property
    def score(self) -> float:
        """The nearest skill's lead over the backbone. It must exceed the router's margin."""
        return self.e_base - self.e_skill

    def to_json(self) -> Json:
        scores = {key: getattr(self, key) for key in ("novelty", "e_base", "e_skill", "score")}
        lookup = self.lookup.to_json() if self.lookup else {"lookup_hit": False}
        found = lookup | (self.choice.to_json() if self.choice else {})
        return finite_json({"target": self.target, **scores, "reason": self.reason, **found})


@dataclass(frozen=True)
class Policy:
    router: Router | None
    """None if it cannot be used, or if the file has only the legacy router."""
    skills: tuple[str, ...]
    """The skills of the router's rows from 1 on."""
    candidates: tuple[str, ...]
    """The skills that can win."""
    obstacle: str | None
    """Why no skill can win, whatever the prompt."""

    @classmethod
    def of(cls, file: CmfFile, include_quarantine: bool = False) -> "Policy":
        header = file.header
        if legacy := tuple(skill["id"] for skill in legacy_classes(header)):
            return cls(None, legacy, legacy, None)
        try:
            descriptors = _usable_descriptors(header)
        except FormatError as error:
            return cls(None, (), (), str(error))
        skills, calibration = scored_classes(header), header["routing"]
        routable = [include_quarantine or is_routable(skill) for skill in skills]
        margin, tables = header["router"]["margin"], (s.get("lookup") or {} for s in skills)
        router = Router.build(
            descriptors,
            [False, *routable],
            [margin, *(max(margin, table.get("route_margin") or margin) for table in tables)],
            calibration["temperature"],
            calibration["novelty_theta"],
        )
        ids = tuple(skill["id"] for skill in skills)
        candidates = tuple(name for name, can_win in zip(ids, routable, strict=True) if can_win)
        obstacle = None if candidates else "no routable skill: none is active with a measured gate"
        return cls(router, ids, candidates, obstacle)

    def decide(self, phi: np.ndarray) -> list[Decision]:
        assert self.router is not None
        scores, names = decide_all(self.router, phi), (None, *self.skills)
        errors = np.asarray(scores.errors)
        return [
            Decision(
                skill=names[scores.target[row]],
                reason=_REASONS[Outcome(int(scores.outcome[row]))].format(
                    winner=names[scores.winner[row]]
                ),
                nearest=names[scores.winner[row]],
                novelty=float(scores.novelty[row]),
                e_base=float(errors[row, 0]),
                e_skill=float(errors[row, 1:].min(initial=np.inf)),
            )
            for row in range(len(phi))
        ]


def _usable_descriptors(header: Json) -> list[Descriptor]:
    if not header.get("router"):
        raise FormatError("no routing (the file declares no router policy)")
    if int(header["router"]["skills_hash"], 16) != skills_hash(header):
        raise FormatError("skills_hash mismatch: the skills changed since the router was fitted")
    if header["router"]["phi"]["pool"] == "key_span":
        raise FormatError("the router's φ pool, key_span, is not implemented")
    if not header.get("routing"):
        raise FormatError("router not calibrated")
    descriptors, width = [], phi_width(header, router_layer(header))
    for name, stored in stored_descriptors(header).items():
        try:
            descriptors.append(Descriptor.from_json(stored, width))
        except FormatError as error:
            # Leaving the class out, as cortiq does, would hand its prompts to a neighbour.
            raise FormatError(f"malformed descriptor of {name}: {error}") from None
    return descriptors
