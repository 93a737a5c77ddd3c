"""Running prompts, each on the lane that the router picks for it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from cmfjax import cmf
from cmfjax.data.conversations import Conversation, Request, earlier_messages, last_text, with_text
from cmfjax.errors import InputError
from cmfjax.files import StrPath
from cmfjax.model import Model, Sampling, stream
from cmfjax.model.decode.generation import generate_numbered, greedy_logits
from cmfjax.model.decode.paths import ForwardPath, check_prompts
from cmfjax.model.decode.sampling import GREEDY
from cmfjax.model.loading import Loader
from cmfjax.model.settings import Settings
from cmfjax.progress import Progress, silent
from cmfjax.routing.legacy import decide_legacy
from cmfjax.routing.lookup.step import LookupStep, generation_text, key_first_records, stored_answer
from cmfjax.routing.phi import compute_phi
from cmfjax.routing.policy import Decision, Policy


@dataclass(frozen=True)
class Reply:
    text: str
    decision: Decision


class Lanes:
    """A file's backbone and skills, behind its router.

    A lane is loaded when a prompt first needs it. Lanes share the backbone's arrays, and every
    request starts from an empty KV cache. A lookup table has no lane of its own.

    A prompt is a string or a `cmfjax.data.Conversation`, whose last message decides its lane.
    `route` is `auto` to ask the router, `backbone` (or `none`), or a skill's id. `lookup_mode` is
    `answer`, `context` or `off`. `task`, `packed` and `growth` are as in `cmfjax.model.load`.
    """

    def __init__(
        self,
        file: StrPath | cmf.CmfFile | Loader,
        *,
        include_quarantine: bool = False,
        lookup_mode: str | None = None,
        task: str | None = None,
        packed: bool = False,
        growth: str | None = None,
    ) -> None:
        if not isinstance(file, Loader):
            file = Loader(file, Settings.resolve(packed, growth, lookup_mode), task)
        self._loader, self.file, self.settings = file, file.file, file.settings
        self.config, self.frame, self.growth = file.config, file.frame, file.settings.growth
        self._lanes: dict[str | None, Model] = {}
        self.include_quarantine = include_quarantine
        self.policy = Policy.of(self.file, include_quarantine)
        self.lookup = LookupStep(self.file, self.settings.lookup_mode)

    def lane(self, skill: str | None = None) -> Model:
        """The model that runs `skill`, or the backbone."""
        skill = None if self.lookup.is_table(skill) else skill
        if skill not in self._lanes:
            self._lanes[skill] = self._loader.load(skill)
        return self._lanes[skill]

    def phi(self, prompts: Sequence[Request], progress: Progress = silent) -> np.ndarray:
        """The router's input `[len(prompts), H]`, for `decide(lanes.policy.router, phi)`."""
        if not self.file.header.get("router"):
            raise InputError(f"{self.file.path} has no router")
        spec, prompts = self.file.header["router"]["phi"], _listed(prompts)
        layer, prefix = spec["layer"], spec.get("prefix_ids", [])
        return compute_phi(self.lane(), [*map(last_text, prompts)], [layer], prefix, progress)[
            layer
        ]

    def decide(
        self,
        prompts: Sequence[Request],
        route: str = "auto",
        progress: Progress = silent,
        *,
        history: Sequence[Sequence[str]] | None = None,
        key_first: bool = True,
    ) -> list[Decision]:
        """Where each prompt goes. The scores are the same alone and in any batch.

        Args:
            history: Each prompt's earlier user messages, oldest first. A table looks there for a
                key when the prompt has none. By default, those of a conversation.
            key_first: Whether such tables may take a prompt that the router gave the backbone.
        """
        prompts, may_take = _listed(prompts), []
        if route != "auto":
            skill = None if route in ("backbone", "none") else self.file.skill(route)["id"]
            decisions = [Decision(skill, f"forced: --route {route}")] * len(prompts)
        elif self.policy.router is not None and prompts:
            phi = self.phi(prompts, progress)
            with self.config.applied():
                picks = self.policy.decide(phi)
            decisions = [*map(self._enforce_contract, picks, prompts)]
            tables = key_first_records(self.file) if key_first else []
            may_take = [table for table in tables if table in self.policy.candidates]
        elif self.policy.candidates and prompts:
            texts, limit = [*map(last_text, prompts)], self.settings.novelty_limit
            decisions = decide_legacy(self.file.header, self.lane(), texts, limit)
        else:
            decisions = [Decision(None, str(self.policy.obstacle))] * len(prompts)
        requests = zip(decisions, history or map(_user_turns, prompts), prompts, strict=True)
        return [
            self.lookup.apply(
                decision,
                [*earlier, last_text(last)],
                [table for table in may_take if not self._unmet_contract(table, last)],
            )
            for decision, earlier, last in requests
        ]

    def run(
        self,
        prompts: Sequence[Request],
        max_tokens: int = 128,
        *,
        route: str = "auto",
        history: Sequence[Sequence[str]] | None = None,
        sampling: Sampling | None = GREEDY,
        key: jax.Array | None = None,
        progress: Progress = silent,
    ) -> list[Reply]:
        """Route and answer each prompt.

        With `sampling=None` a skill answers greedily, as it was gated, and the backbone samples.
        Prompt `i` draws from `fold_in(key, i)`, whichever lanes its neighbours take.
        """
        prompts = _listed(prompts)
        check_prompts(self.config, [self.frame.encode_prompt(p) for p in prompts], max_tokens)
        decisions = self.decide(prompts, route, progress, history=history)
        texts = {
            i: text
            for i, decision in enumerate(decisions)
            if (text := stored_answer(decision)) is not None
        }
        unanswered = {i: decision for i, decision in enumerate(decisions) if i not in texts}
        for skill, indices, framed in self._by_lane(prompts, unanswered):
            numbered, chosen = (
                dict(zip(indices, framed, strict=True)),
                _sampling_for(skill, sampling),
            )
            replies = generate_numbered(
                self.lane(skill), numbered, max_tokens, chosen, key, "batched", progress
            )
            texts |= {index: self.frame.decode(reply) for index, reply in replies.items()}
        return [Reply(texts[index], decision) for index, decision in enumerate(decisions)]

    def stream(
        self,
        prompt: Request,
        max_tokens: int = 128,
        *,
        route: str = "auto",
        sampling: Sampling | None = GREEDY,
        key: jax.Array | None = None,
    ) -> tuple[Decision, Iterator[str]]:
        """Route one prompt, and answer it piece by piece on the `single` path."""
        check_prompts(self.config, [self.frame.encode_prompt(prompt)], max_tokens)
        [decision] = self.decide([prompt], route)
        if (answer := stored_answer(decision)) is not None:
            return decision, iter([answer])
        [(skill, _, [framed])] = self._by_lane([prompt], {0: decision})
        chosen = _sampling_for(skill, sampling)
        tokens = stream(self.lane(skill), framed, max_tokens, sampling=chosen, key=key)
        return decision, self.frame.decode_stream(tokens)

    def logits(
        self,
        prompts: Sequence[Request],
        decisions: Sequence[Decision],
        steps: int,
        path: ForwardPath = "batched",
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each prompt's index and its logits `[steps + 1, V]` on its lane, in no fixed order.

        A table's answer has no logits, so such a prompt gets the backbone's.
        """
        for skill, indices, framed in self._by_lane(_listed(prompts), dict(enumerate(decisions))):
            for row, logits in greedy_logits(self.lane(skill), framed, steps, path):
                yield indices[row], logits

    def _by_lane(
        self, prompts: Sequence[Request], decisions: dict[int, Decision]
    ) -> Iterator[tuple[str | None, list[int], list[list[int]]]]:
        lanes = defaultdict(list)
        for index, decision in decisions.items():
            lanes[None if decision.lookup else decision.skill].append(index)
        for skill, indices in lanes.items():
            requests = (
                with_text(prompts[i], generation_text(decisions[i], last_text(prompts[i])))
                for i in indices
            )
            yield skill, indices, [*map(self.frame.encode_prompt, requests)]

    def _unmet_contract(self, skill: str, request: Request) -> str | None:
        contract = self.file.skill(skill).get("prompt_contract")
        return None if contract is None or self.frame.satisfies(contract, request) else contract

    def _enforce_contract(self, decision: Decision, request: Request) -> Decision:
        if decision.skill and (contract := self._unmet_contract(decision.skill, request)):
            return replace(decision, skill=None, reason=f"prompt contract {contract} not satisfied")
        return decision


def _listed(prompts: Sequence[Request] | Conversation) -> Sequence[Request]:
    """A string is a sequence too, and must not become one prompt a character."""
    return [prompts] if isinstance(prompts, str | Conversation) else prompts


def _user_turns(request: Request) -> list[str]:
    return [message.content for message in earlier_messages(request) if message.role == "user"]


def _sampling_for(skill: str | None, asked: Sampling | None) -> Sampling:
    return asked or (Sampling() if skill is None else GREEDY)
