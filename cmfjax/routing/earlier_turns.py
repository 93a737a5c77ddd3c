"""What the earlier turns of a skill's conversations were like, apart from its own requests."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from cmfjax._io.files import Json
from cmfjax._io.validation import Shape, check
from cmfjax.cmf import CmfFile
from cmfjax.cmf.records import origin_field
from cmfjax.data.rows import prompt_digest
from cmfjax.errors import naming
from cmfjax.routing.features import ReadPhi
from cmfjax.routing.follow_ups import FollowUps


class _Stored(Shape):
    version: Literal[1]
    repeated: list[str]
    line: dict | None


@dataclass(frozen=True)
class EarlierTurns:
    repeated: list[str]
    """The digests of turns that came more than once, such as "Hi"."""
    line: FollowUps | None
    """Between those turns and general prompts, if there were enough of them."""

    def to_json(self) -> Json:
        return {"version": 1, "repeated": self.repeated, "line": self.line and self.line.to_json()}

    def strange(self, read: ReadPhi, texts: Sequence[str]) -> list[str]:
        new = [text for text in texts if prompt_digest(text) not in self.repeated]
        if not (new and self.line):
            return new
        return [t for t, known in zip(new, self.line.accepts(read, new), strict=True) if not known]


def stored_turns(file: CmfFile, skills: Collection[str]) -> dict[str, EarlierTurns]:
    found = {}
    for skill in skills:
        if (stored := origin_field(file.skill(skill), "earlier_turns")) is not None:
            with naming(f"{file.path}: skill {skill!r}"):
                own = check(_Stored, stored, "origin.earlier_turns")
                line = own.line and FollowUps.from_json(own.line, file.header)
            found[skill] = EarlierTurns(own.repeated, line or None)
    return found
