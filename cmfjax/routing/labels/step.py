"""The label step, which follows the router's decision and shares its pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from cmfjax import cmf
from cmfjax.cmf.kinds import LABELS, kind_of
from cmfjax.routing.labels.skill import LabelSkill
from cmfjax.routing.policy import Decision

Phi = Mapping[int, np.ndarray]


class LabelStep:
    """A file's label heads, each loaded when first needed."""

    def __init__(self, file: cmf.CmfFile) -> None:
        self.file = file
        self.settings = {
            name: s["labels"] for name, s in file.skills.items() if kind_of(s) is LABELS
        }
        self._skills: dict[str, LabelSkill] = {}

    def skill(self, skill_id: str) -> LabelSkill:
        if skill_id not in self._skills:
            self._skills[skill_id] = LabelSkill(self.file, skill_id)
        return self._skills[skill_id]

    def layers(self, skills: Sequence[str], prefix_ids: Sequence[int]) -> set[int]:
        """What the router's pass, under `prefix_ids`, can read for these skills as it goes."""
        heads = (self.settings[name] for name in skills if name in self.settings)
        return {
            n for head in heads if head["prefix_ids"] == prefix_ids for n in head["state_layers"]
        }

    def apply(
        self,
        decisions: Sequence[Decision],
        texts: Sequence[str],
        routed_on: Phi,
        read: Callable[[Sequence[str], Sequence[int], Sequence[int]], Phi],
    ) -> list[Decision]:
        """`routed_on` is empty if the lane was pinned, and a pinned skill never declines."""
        found = [*decisions]
        for name, head in self.settings.items():
            if not (rows := [i for i, decision in enumerate(decisions) if decision.skill == name]):
                continue
            own, layers = [texts[i] for i in rows], head["state_layers"]
            if routed_on and self.layers(
                [name], self.file.header["router"]["phi"].get("prefix_ids", [])
            ):
                phi: Phi = {layer: routed_on[layer][rows] for layer in layers}
            else:
                phi = read(own, layers, head["prefix_ids"])
            for row, choice in zip(rows, self.skill(name).choose(own, phi), strict=True):
                found[row] = replace(decisions[row], choice=choice)
                if routed_on and choice.doubt:
                    found[row] = replace(
                        found[row], skill=None, reason=f"{name} declined: {choice.doubt}"
                    )
        return found
