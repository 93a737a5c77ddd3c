"""The label step, which follows the router's decision."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from cmfjax import cmf
from cmfjax.cmf.kinds import LABELS, kind_of
from cmfjax.routing.features import Features, ReadPhi
from cmfjax.routing.labels.skill import LabelSkill
from cmfjax.routing.policy import Decision


class LabelStep:
    """A file's label heads, each loaded when first needed."""

    def __init__(self, file: cmf.CmfFile, features: Features) -> None:
        self._file, self._features = file, features
        self.settings = {
            name: s["labels"] for name, s in file.skills.items() if kind_of(s) is LABELS
        }
        self._skills: dict[str, LabelSkill] = {}

    def skill(self, skill_id: str) -> LabelSkill:
        if skill_id not in self._skills:
            self._skills[skill_id] = LabelSkill(self._file, skill_id, self._features)
        return self._skills[skill_id]

    def layers(self, skills: Sequence[str], prefix_ids: Sequence[int]) -> set[int]:
        """What a pass of the backbone, under `prefix_ids`, can read for these skills as it goes."""
        heads = (self.settings[name] for name in skills if name in self.settings)
        alike = (head for head in heads if head["prefix_ids"] == prefix_ids)
        return {layer for head in alike for layer in head["state_layers"] if layer >= 0}

    def apply(
        self,
        decisions: Sequence[Decision],
        texts: Sequence[str],
        read: ReadPhi,
        route: Callable[[Sequence[str]], list[Decision]],
        candidates: Collection[str],
    ) -> list[Decision]:
        """`candidates` may also take a request that they find inside a declined message."""
        found = [*decisions]
        for name in self.settings:
            if rows := [i for i, decision in enumerate(decisions) if decision.skill == name]:
                choices = self.skill(name).choose([texts[row] for row in rows], read)
                for row, choice in zip(rows, choices, strict=True):
                    found[row] = replace(decisions[row], choice=choice)
                    if choice.doubt and not decisions[row].pinned:
                        reason = f"{name} declined: {choice.doubt}"
                        found[row] = replace(found[row], skill=None, reason=reason)
        for name in (name for name, head in self.settings.items() if head.get("by_passage")):
            for row, whole in enumerate(found):
                if whole.skill == name or (whole.skill is None and name in candidates):
                    found[row] = self._within(name, whole, texts[row], read, route) or whole
        return found

    def _within(
        self,
        name: str,
        whole: Decision,
        text: str,
        read: ReadPhi,
        route: Callable[[Sequence[str]], list[Decision]],
    ) -> Decision | None:
        if (found := self.skill(name).request_within(text, read)) is None:
            return None
        passage, choice = found
        if whole.choice and not whole.choice.doubt and whole.choice.similarity >= choice.similarity:
            return None
        if (routed := whole if whole.pinned else route([passage])[0]).skill != name:
            return None
        return replace(routed, choice=choice, reason=f"{routed.reason}, for a part of the message")
