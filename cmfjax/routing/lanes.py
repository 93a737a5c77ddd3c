"""Running prompts, each on the lane that the router picks for it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from cmfjax import cmf
from cmfjax.files import StrPath
from cmfjax.model import Model, Sampling, generate, stream
from cmfjax.model.generation import greedy_logits
from cmfjax.model.loading import Loader
from cmfjax.model.paths import ForwardPath, check_prompts
from cmfjax.model.sampling import GREEDY
from cmfjax.progress import Progress, silent
from cmfjax.routing.phi import compute_phi
from cmfjax.routing.policy import Decision, Policy


@dataclass(frozen=True)
class Reply:
    text: str
    decision: Decision


class Lanes:
    """A file's backbone and skills, behind its router.

    A lane is loaded when a prompt first needs it. Lanes share the backbone's arrays, and every
    request starts from an empty KV cache.

    `route` is `auto` to ask the router, `backbone` (or `none`), or a skill's id. `task` and
    `packed` are as in `cmfjax.model.load`.
    """

    def __init__(
        self,
        file: StrPath | cmf.CmfFile,
        *,
        include_quarantine: bool = False,
        task: str | None = None,
        packed: bool = False,
    ) -> None:
        self.file = file if isinstance(file, cmf.CmfFile) else cmf.open(file)
        self._loader = Loader(self.file, task, packed)
        self._lanes: dict[str | None, Model] = {}
        self.config, self.frame = self._loader.config, self._loader.frame
        self.include_quarantine = include_quarantine
        self.policy = Policy.of(self.file, include_quarantine)

    def lane(self, skill: str | None = None) -> Model:
        """The model that runs `skill`, or the backbone."""
        if skill not in self._lanes:
            self._lanes[skill] = self._loader.load(skill)
        return self._lanes[skill]

    def decide(
        self, prompts: Sequence[str], route: str = "auto", progress: Progress = silent
    ) -> list[Decision]:
        """Where each prompt goes. The scores are the same alone and in any batch."""
        if route != "auto":
            skill = None if route in ("backbone", "none") else self.file.skill(route)["id"]
            return [Decision(skill, f"forced: --route {route}")] * len(prompts)
        if self.policy.router is None or not prompts:
            return [Decision(None, str(self.policy.obstacle))] * len(prompts)
        spec = self.file.header["router"]["phi"]
        layer, prefix = spec["layer"], spec.get("prefix_ids", [])
        phi = compute_phi(self.lane(), prompts, [layer], prefix, progress)[layer]
        return [self._enforce_contract(decision) for decision in self.policy.decide(phi)]

    def run(
        self,
        prompts: Sequence[str],
        max_tokens: int = 128,
        *,
        route: str = "auto",
        sampling: Sampling | None = GREEDY,
        key: jax.Array | None = None,
        progress: Progress = silent,
    ) -> list[Reply]:
        """Route and answer each prompt.

        With `sampling=None` a skill answers greedily, as it was gated, and the backbone samples.
        """
        check_prompts(self.config, [self.frame.encode_prompt(p) for p in prompts], max_tokens)
        decisions = self.decide(prompts, route, progress)
        texts: dict[int, str] = {}
        for skill, indices, framed in self._by_lane(prompts, decisions):
            chosen = _sampling_for(skill, sampling)
            replies = generate(
                self.lane(skill), framed, max_tokens, sampling=chosen, key=key, progress=progress
            )
            texts |= dict(zip(indices, map(self.frame.decode, replies), strict=True))
        return [Reply(texts[index], decision) for index, decision in enumerate(decisions)]

    def stream(
        self,
        prompt: str,
        max_tokens: int = 128,
        *,
        route: str = "auto",
        sampling: Sampling | None = GREEDY,
        key: jax.Array | None = None,
    ) -> tuple[Decision, Iterator[str]]:
        """Route one prompt, and answer it piece by piece on the `single` path."""
        framed = self.frame.encode_prompt(prompt)
        check_prompts(self.config, [framed], max_tokens)
        [decision] = self.decide([prompt], route)
        chosen = _sampling_for(decision.skill, sampling)
        tokens = stream(self.lane(decision.skill), framed, max_tokens, sampling=chosen, key=key)
        return decision, self.frame.decode_stream(tokens)

    def logits(
        self,
        prompts: Sequence[str],
        decisions: Sequence[Decision],
        steps: int,
        path: ForwardPath = "batched",
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each prompt's index and its logits `[steps + 1, V]` on its lane, in no fixed order."""
        for skill, indices, framed in self._by_lane(prompts, decisions):
            for row, logits in greedy_logits(self.lane(skill), framed, steps, path):
                yield indices[row], logits

    def _by_lane(
        self, prompts: Sequence[str], decisions: Sequence[Decision]
    ) -> Iterator[tuple[str | None, list[int], list[list[int]]]]:
        lanes = defaultdict(list)
        for index, decision in enumerate(decisions):
            lanes[decision.skill].append(index)
        for skill, indices in lanes.items():
            yield skill, indices, [self.frame.encode_prompt(prompts[index]) for index in indices]

    def _enforce_contract(self, decision: Decision) -> Decision:
        if decision.skill is None:
            return decision
        contract = self.file.skill(decision.skill).get("prompt_contract")
        if contract in (None, self.frame.contract):
            return decision
        return replace(decision, skill=None, reason=f"prompt contract {contract} not satisfied")


def _sampling_for(skill: str | None, asked: Sampling | None) -> Sampling:
    return asked or (Sampling() if skill is None else GREEDY)
