"""Keeping "And tomorrow?" with the skill that took the turn before it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from cmfjax._io.files import Json
from cmfjax._io.validation import Count, Shape, check
from cmfjax.cmf import CmfFile
from cmfjax.cmf.encoder import ENCODER, phi_width
from cmfjax.cmf.records import origin_field
from cmfjax.data.conversations import Request, last_text, user_turns
from cmfjax.errors import FormatError, UnsupportedError, naming
from cmfjax.routing.features import ReadPhi
from cmfjax.routing.policy import Decision

VERSION = 1
_TURNS_BACK = 8


class _Stored(Shape):
    layer: Annotated[int, Field(ge=ENCODER)]
    prefix_ids: list[Count]
    direction: list[float]
    threshold: float


@dataclass(frozen=True)
class FollowUps:
    """A line in φ between a skill's follow-ups and general prompts.

    It names its own layer and prefix, so that a refit of the router leaves it valid.
    """

    layer: int
    prefix_ids: list[int]
    direction: list[float]
    threshold: float

    @classmethod
    def from_json(cls, stored: object, header: Json) -> "FollowUps":
        if isinstance(stored, dict) and stored.get("version") != VERSION:
            raise UnsupportedError("its rule for follow-ups is of a later kind; upgrade cmfjax")
        rule = cls(**vars(check(_Stored, stored, "origin.follow_ups")))
        depth = header["arch"]["num_layers"]
        readable = rule.layer < depth and (rule.layer >= 0 or "encoder" in header)
        if not readable or len(rule.direction) != phi_width(header, rule.layer):
            raise FormatError("its rule for follow-ups does not fit this model")
        return rule

    def to_json(self) -> Json:
        return {"version": VERSION} | vars(self)

    def accepts(self, read: ReadPhi, texts: Sequence[str]) -> np.ndarray:
        phi = read(texts, [self.layer], self.prefix_ids)[self.layer]
        # Row by row, since a matrix product's last bits depend on the number of rows.
        return (phi * np.array(self.direction)).sum(1) > self.threshold


def stored_rules(file: CmfFile, skills: Collection[str]) -> dict[str, FollowUps]:
    rules = {}
    for skill in skills:
        if (stored := origin_field(file.skill(skill), "follow_ups")) is not None:
            with naming(f"{file.path}: skill {skill!r}"):
                rules[skill] = FollowUps.from_json(stored, file.header)
    return rules


def follow(
    rules: Mapping[str, FollowUps],
    read: ReadPhi,
    route: Callable[[Sequence[str]], list[Decision]],
    requests: Sequence[Request],
    decisions: Sequence[Decision],
) -> list[Decision]:
    """Give a message that the router declined to the skill that it follows up on.

    Nothing is remembered between requests: the earlier turns are routed again, from the oldest.
    """
    chains = {
        index: [*user_turns(request)[-_TURNS_BACK:], last_text(request)]
        for index, request in enumerate(requests)
        if decisions[index].skill is None and user_turns(request)
    }
    if not chains:
        return [*decisions]
    earlier = [*dict.fromkeys(text for chain in chains.values() for text in chain[:-1])]
    picks = {text: pick.skill for text, pick in zip(earlier, route(earlier), strict=True)}
    later = [*dict.fromkeys(text for chain in chains.values() for text in chain[1:])]
    follows = {
        (skill, text)
        for skill in rules.keys() & picks.values()
        for text, accepted in zip(later, rules[skill].accepts(read, later), strict=True)
        if accepted
    }
    followed = [*decisions]
    for index, (*before, last) in chains.items():
        skill = None
        for text in before:
            skill = picks[text] or (skill if (skill, text) in follows else None)
        if (skill, last) in follows:
            reason = f"a follow-up to a turn of {skill}"
            followed[index] = replace(decisions[index], skill=skill, reason=reason)
    return followed
