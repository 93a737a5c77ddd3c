"""Running prompts, each on the lane that the router picks for it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeAlias

import jax
import numpy as np

from cmfjax import cmf, engine
from cmfjax._io.files import Json, StrPath
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.encoder import router_layer
from cmfjax.cmf.versions import current_id
from cmfjax.data.conversations import (
    Conversation,
    Request,
    last_text,
    user_turns,
)
from cmfjax.engine import generation
from cmfjax.engine.schemas import SCHEMA_TOKENS, Constraint, Voice
from cmfjax.errors import InputError
from cmfjax.model import Model
from cmfjax.model.chat.demands import NO_DEMANDS, Demands
from cmfjax.model.hf.chat_files import recommended_sampling
from cmfjax.model.loading import Loader
from cmfjax.model.nn.forward import check_prompts
from cmfjax.model.sampling import GREEDY, Sampling, check_request, recommended
from cmfjax.model.settings import Settings
from cmfjax.routing.context import ContextRule
from cmfjax.routing.features import Features, Readings
from cmfjax.routing.follow_ups import follow, stored_rules
from cmfjax.routing.jobs import honoured, make_job
from cmfjax.routing.labels.skill import LabelSkill
from cmfjax.routing.labels.step import LabelStep
from cmfjax.routing.legacy import decide_legacy
from cmfjax.routing.lookup.step import LookupStep, key_first_records
from cmfjax.routing.policy import Decision, Policy
from cmfjax.routing.replies import Job, Reply, ReplyStream

_USUAL_TOKENS = 128
Asked: TypeAlias = Sampling | Json | None
"""A way to sample; or some of its fields, with the model's own for the others."""


class Lanes:
    """A file's backbone and skills, behind its router.

    A lane is loaded when a prompt first needs it. Lanes share the backbone's arrays.
    Tables and label skills have no lane of their own.

    A prompt is a string or a `cmfjax.data.Conversation`, whose last message decides its lane.
    `route` is `auto` to ask the router, `backbone` (or `none`), or a skill's id. `lookup_mode` is
    `answer`, `context` or `off`. `task`, `packed`, `growth` and `frame` are as in
    `cmfjax.model.load`.

    A request goes to the backbone if it holds earlier turns, tools or a system prompt that its
    skill never saw, unless that prompt only sets a manner. With `drop_unseen` it stays with the
    skill, whose lane leaves those out.
    `otherwise` is the reply to whatever no skill takes, in place of the backbone's.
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
        frame: str | None = None,
        drop_unseen: bool = False,
        otherwise: str | None = None,
    ) -> None:
        if not isinstance(file, Loader):
            file = Loader(file, Settings.resolve(packed, growth, lookup_mode), task, frame)
        self._loader, self.file, self.settings = file, file.file, file.settings
        self.config, self.frame, self.growth = file.config, file.frame, file.settings.growth
        self.frames, self.otherwise = file.frames, otherwise
        self._lanes: dict[str | None, Model] = {}
        self.include_quarantine, self.drop_unseen = include_quarantine, drop_unseen
        self.policy = Policy.of(self.file, include_quarantine)
        self.follow_ups = stored_rules(self.file, self.policy.candidates)
        self.lookup = LookupStep(self.file, self.settings.lookup_mode)
        self._context = ContextRule(file, self.policy.candidates, self.lookup, drop_unseen)
        self.features = Features.of(self.file, partial(_lane, self._lanes, file, None))
        self._labels = LabelStep(self.file, self.features)

    @cached_property
    def with_quarantine(self) -> "Lanes":
        """These lanes as they would route if every skill that is not retired were active."""
        return type(self)(self._loader, include_quarantine=True, drop_unseen=self.drop_unseen)

    def labels(self, skill: str) -> LabelSkill:
        """A label skill's `head`, and the `inputs` that `classify` takes."""
        if (skill := current_id(self.file, skill)) not in self._labels.settings:
            raise InputError(f"{skill!r} is not a label skill")
        return self._labels.skill(skill)

    def lane(self, skill: str | None = None) -> Model:
        """The model that runs `skill`, or the backbone."""
        skill = skill and current_id(self.file, skill)
        skill = None if self.lookup.is_table(skill) or skill in self._labels.settings else skill
        return _lane(self._lanes, self._loader, skill)

    def in_service(self) -> dict[str | None, Model]:
        """The backbone, and every skill that the router can choose and that has a lane."""
        models = {name: self.lane(name) for name in self.policy.candidates}
        return {None: self.lane()} | {n: own for n, own in models.items() if own is not self.lane()}

    @property
    def phi_source(self) -> tuple[int, list[int]]:
        """The layer that the router reads, which is -1 for the encoder; and its prefix ids."""
        if (layer := router_layer(self.file.header)) is None:
            raise InputError(f"{self.file.path} has no router")
        return layer, self.file.header["router"]["phi"].get("prefix_ids", [])

    def phi(self, prompts: Sequence[Request], progress: Progress = silent) -> np.ndarray:
        """The router's input `[len(prompts), H]`, for `decide(lanes.policy.router, phi)`."""
        (layer, prefix), texts = self.phi_source, [*map(last_text, _listed(prompts))]
        return self.features.read(texts, [layer], prefix, progress)[layer]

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
        texts = [*map(last_text, prompts)]
        layer, prefix = self.phi_source if self.policy.router else (0, [])
        also = self._labels.layers(self.policy.candidates, prefix)
        read = Readings(self.features, progress, also, prefix)

        def pick(texts: Sequence[str]) -> list[Decision]:
            phi = read(texts, [layer], prefix)[layer]
            with self.config.applied():
                return self.policy.decide(phi)

        if route != "auto":
            skill = None if route in ("backbone", "none") else current_id(self.file, route)
            decisions = [Decision(skill, f"forced: --route {route}", pinned=True)] * len(prompts)
            decisions = self._labels.apply(decisions, texts, read, pick, ())
        elif self.policy.router is not None and prompts:
            picks = pick(texts)
            if self.follow_ups:
                picks = follow(self.follow_ups, read, pick, prompts, picks)
            decisions = self._labels.apply(picks, texts, read, pick, self.policy.candidates)
            tables = key_first_records(self.file) if key_first else []
            may_take = [table for table in tables if table in self.policy.candidates]
        elif self.policy.candidates and prompts:
            limit = self.settings.novelty_limit
            decisions = decide_legacy(self.file.header, self.lane(), texts, limit)
        else:
            decisions = [Decision(None, str(self.policy.obstacle))] * len(prompts)
        requests = zip(decisions, history or map(user_turns, prompts), texts, strict=True)
        decisions = [
            self.lookup.apply(d, [*earlier, last], may_take) for d, earlier, last in requests
        ]
        if route != "auto" or self.policy.router is None:
            return decisions
        pairs = zip(decisions, prompts, strict=True)
        return [self._context.enforce(*pair, self.follow_ups, read, pick) for pair in pairs]

    def job(self, request: Request, decision: Decision, demands: Demands = NO_DEMANDS) -> Job:
        """The lane that runs a routed request, the exact ids that it runs, and how to read them."""
        return make_job(self._loader, request, decision, demands, self.drop_unseen, self.otherwise)

    def honoured(self, decision: Decision, demands: Demands) -> Decision:
        """The decision that `job` will follow."""
        return honoured(self._loader, decision, demands)

    def run(
        self,
        prompts: Sequence[Request],
        max_tokens: int | None = None,
        *,
        route: str = "auto",
        history: Sequence[Sequence[str]] | None = None,
        sampling: Asked = GREEDY,
        key: jax.Array | None = None,
        schema: Json | None = None,
        rows: int | None = None,
        progress: Progress = silent,
    ) -> list[Reply]:
        """Route and answer each prompt.

        `max_tokens` is by default 128, or 1,024 for a skill with a schema, if that fits.
        With `sampling=None` a skill answers greedily, as it was gated, and the backbone samples.
        Prompt `i` draws from `fold_in(key, i)`, whichever lanes its neighbours take.
        Replies follow the JSON `schema`, if there is one. `rows` is as in `cmfjax.model.generate`.
        """
        prompts = _listed(prompts)
        decisions = self.decide(prompts, route, progress, history=history)
        jobs = [*map(partial(self.job, demands=Demands(schema)), prompts, decisions)]
        asked = self._requests(jobs, max_tokens, sampling, key)
        requests = [*asked.values()]
        replies = generation.replies(self._models(requests), requests, rows, progress)
        generated = dict(zip(asked, replies, strict=True))
        return [job.reply(generated.get(index, ())) for index, job in enumerate(jobs)]

    def stream(
        self,
        prompt: Request,
        max_tokens: int | None = None,
        *,
        route: str = "auto",
        sampling: Asked = GREEDY,
        key: jax.Array | None = None,
        schema: Json | None = None,
        rows: int = engine.ONE_USER_ROWS,
    ) -> tuple[Decision, ReplyStream]:
        """Route one prompt, and answer it piece by piece, as `run` does with as many `rows`."""
        job = self.job(prompt, self.decide([prompt], route)[0], Demands(schema))
        requests = [*self._requests([job], max_tokens, sampling, key).values()]
        tokens = generation.run(self._models(requests), requests, rows)
        return job.decision, ReplyStream(job, (token.id for token in tokens))

    def logits(
        self,
        prompts: Sequence[Request],
        decisions: Sequence[Decision],
        steps: int,
        rows: int | None = None,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each prompt's index and its logits `[steps + 1, V]` on its lane, in no fixed order.

        A table's answer has no logits, so such a prompt gets the backbone's.
        """
        jobs = map(self.job, _listed(prompts), decisions)
        requests = [job.for_logits(steps) for job in jobs]
        check_prompts(self.config, [request.ids for request in requests], steps + 1)
        return generation.logits(self._models(requests), requests, rows)

    def sampling_for(self, lane: str | None, asked: Asked) -> Sampling:
        """With nothing `asked`, greedy for a skill and the model's own sampling for the backbone.

        A dictionary changes some of the model's settings. A `Sampling` takes only its penalty.
        """
        usual = recommended(recommended_sampling(self.file))
        if not asked:
            return usual if lane is None else GREEDY
        if isinstance(asked, Sampling):
            asked = {name: value for name, value in vars(asked).items() if value is not None}
        if asked.get("temperature") == 0:
            return Sampling(**asked)
        return replace(usual, **{"temperature": usual.temperature or 1.0, **asked})

    def _models(self, requests: Sequence[engine.Request]) -> dict[str | None, Model]:
        return {request.lane: self.lane(request.lane) for request in requests}

    def request(
        self, job: Job, max_tokens: int, sampling: Asked, key: Sequence[int]
    ) -> engine.Request:
        """What the engine runs for a `job` whose answer is not stored."""
        return engine.Request(
            job.ids,
            max_tokens,
            job.lane,
            job.frame.stop_ids,
            self.sampling_for(job.lane, sampling),
            key,
            Constraint.of(Voice(self.config, job.frame), job.request, job.demands),
        )

    def _requests(
        self, jobs: Sequence[Job], max_tokens: int | None, sampling: Asked, key: jax.Array | None
    ) -> dict[int, engine.Request]:
        """By the index of their jobs."""
        prompts = [job.ids if job.stored_answer is None else [0] for job in jobs]
        check_prompts(self.config, prompts, 1 if max_tokens is None else max_tokens)
        keys, found = generation.keys_for(key, len(jobs)), {}
        for index, job in enumerate(jobs):
            if job.stored_answer is None:
                is_structured = job.frame.habits and job.frame.habits.is_structured
                room = self.config.max_positions - len(job.ids)
                usual = min(SCHEMA_TOKENS if is_structured else _USUAL_TOKENS, room)
                tokens = usual if max_tokens is None else max_tokens
                found[index] = self.request(job, tokens, sampling, keys[index])
                check_request(tokens, found[index].sampling, key)
        return found


def _lane(loaded: dict[str | None, Model], loader: Loader, skill: str | None) -> Model:
    """No method, or the features would hold their lanes in a cycle, and weights be freed late."""
    if skill not in loaded:
        loaded[skill] = loader.load(skill)
    return loaded[skill]


def _listed(prompts: Sequence[Request] | Conversation) -> Sequence[Request]:
    """A string is a sequence too, and must not become one prompt a character."""
    return [prompts] if isinstance(prompts, str | Conversation) else prompts
