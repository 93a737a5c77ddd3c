"""The engine: it asks the scheduler for steps, dispatches them, and hands back their tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import jax
import numpy as np

from cmfjax.engine import programs, scheduler
from cmfjax.engine.lanes import LaneWeights, Pass
from cmfjax.engine.requests import Failure, Request, Token
from cmfjax.engine.scheduler import Entry, Plan, Schedule
from cmfjax.engine.shapes import Shapes
from cmfjax.engine.state import State, bytes_a_token, empty_state
from cmfjax.engine.step import Step
from cmfjax.errors import InputError
from cmfjax.model import sampling
from cmfjax.model.loading import Model
from cmfjax.model.nn.forward import check_prompts

_IDLE = Request((), 0)


class _Flight(NamedTuple):
    """A decoding step that has been dispatched, with the results that some row asked for."""

    plan: Plan
    picked: jax.Array
    odds: tuple[jax.Array, jax.Array] | None
    logits: jax.Array | None


class Engine:
    """For one thread. Call `turn` while it is `busy`; requests join and leave between turns.

    Args:
        models: The backbone under the name None, and skills that were loaded over it.
        budget: The bytes of all pages, which are allocated at once.
    """

    def __init__(self, models: Mapping[str | None, Model], shapes: Shapes, budget: int) -> None:
        self._lanes, self._numbers = LaneWeights(models, shapes), count()
        self.config, self.shapes = self._lanes.config, self._lanes.shapes
        self.pages = budget // (bytes_a_token(self.config) * shapes.page)
        self.reset()

    def reset(self) -> None:
        """Forget every request and page. A step that failed has taken its donated state with it."""
        self._schedule = Schedule.empty(self.shapes, self.pages)
        self._requests: dict[int, Request] = {}
        self._prompt_odds: dict[int, list[list[tuple[int, float]]]] = {}
        self._flight: _Flight | None = None
        self._state: State | None = None

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def check(self, request: Request) -> None:
        """Refuse a request that could never run. Any thread may ask."""
        limited = replace(self.config, max_positions=self.shapes.context)
        check_prompts(limited, [request.ids], request.max_tokens)
        tokens, room = len(request.ids) + request.max_tokens, self.pages * self.shapes.page
        if tokens > room:
            raise InputError(
                f"the prompt and its reply need {tokens} tokens, but the budget for pages holds "
                f"{room}; ask for fewer, or raise --cache-mib"
            )

    def submit(self, request: Request) -> int:
        """Queue a request, which waits for a row and for pages. Returns its number."""
        self.check(request)
        entry = Entry(
            next(self._numbers),
            tuple(map(int, request.ids)),
            request.max_tokens,
            self._lanes.lanes[request.lane],
            tuple(request.stop_ids),
            read_from=0 if request.scores_prompt else None,
            constrained=request.constraint is not None,
            salt=request.salt,
        )
        if request.scores_prompt:
            self._prompt_odds[entry.number] = []
        self._schedule = scheduler.submit(self._schedule, entry)
        self._requests[entry.number] = request
        return entry.number

    def cancel(self, number: int) -> None:
        self._prompt_odds.pop(number, None)
        if self._requests.pop(number, None):
            self._schedule = scheduler.remove(self._schedule, number)

    def turn(self) -> list[Token | Failure]:
        """Dispatch the prompts that are due and a decoding step; only then read the one before."""
        prompts: list[Plan] = []
        self._schedule, plan = scheduler.plan(self._schedule)
        while plan and not plan.decodes:
            prompts.append(plan)
            self._schedule, plan = scheduler.plan(self._schedule)
        if prompts:
            for scored in zip(prompts, *self._run(prompts)[:2], strict=True):
                self._score(*scored)
        landing, self._flight = [self._flight], self._decode(plan) if plan else None
        if plan and scheduler.needs_result(self._schedule, plan):
            landing, self._flight = [*landing, self._flight], None
        return [event for flight in landing if flight for event in self._land(flight)]

    def _run(self, plans: Sequence[Plan]) -> tuple[list[Pass], list[jax.Array], State]:
        """Layer by layer, so that a layer's weights stay in the cache for all the steps."""
        config = self.config
        state = self._state or empty_state(config, self.shapes, self.pages, config.kinds)
        held, pools, passes, hidden = state.tokens, [*state.layers], [], []
        for plan in plans:
            begun, embedded, held = self._lanes.begin(plan, held)
            passes.append(begun)
            hidden.append(embedded)
        for index in range(config.layers):
            for n, begun in enumerate(passes):
                hidden[n], pools[index] = begun.layer(index, hidden[n], pools[index])
        self._state = State(held, tuple(pools))
        return passes, hidden, self._state

    def _score(self, plan: Plan, begun: Pass, hidden: jax.Array) -> None:
        """Note the odds of this prompt step's tokens, for the requests that want them."""
        for group, spans in enumerate(plan.groups):
            if not any(span.entry.number in self._prompt_odds for span in spans):
                continue
            nexts = [i for s in spans for i in s.entry.ids[s.start + 1 :][: len(s.tokens)]]
            following = np.resize(np.array(nexts, np.int32), self.shapes.group_tokens)
            head = replace(begun.weights, layers=())
            found = programs.prompt_odds(self.config, head, hidden[group], following)
            rows = zip(*(part.tolist() for part in self.config.layout.fetch(found)), strict=True)
            for entry, _, start, tokens, _ in spans:
                own = [[*zip(*row, strict=True)] for row in islice(rows, len(tokens))]
                self._prompt_odds.get(entry.number, [])[start:] = own

    def _decode(self, plan: Plan) -> _Flight:
        [begun], [hidden], state = self._run([plan])
        config, head = self.config, replace(begun.weights, layers=())
        rows = [self._requests[span.entry.number] for span in plan.spans]
        rows += [_IDLE] * (self.shapes.rows - len(rows))
        logits, step = programs.row_logits(config, head, hidden), begun.flow.step
        picked = _pick(rows, plan, step, state.tokens, logits)
        held = programs.keep_picked(config, state.tokens, step, picked)
        self._state = replace(state, tokens=config.layout.paced(held))
        with_odds = any(row.top_logprobs is not None for row in rows)
        return _Flight(
            plan,
            picked,
            programs.log_odds(logits, picked) if with_odds else None,
            logits if any(row.with_logits for row in rows) else None,
        )

    def _land(self, flight: _Flight) -> list[Token | Failure]:
        picked, odds, logits = self.config.layout.fetch((flight.picked, flight.odds, flight.logits))
        self._schedule, accepted = scheduler.absorb(self._schedule, flight.plan, picked.tolist())
        events: list[Token | Failure] = []
        for number, row, last in accepted:
            request, token = self._requests[number], Token(number, int(picked[row]), last)
            if odds is not None and request.top_logprobs is not None:
                pairs = zip(odds[0][row].tolist(), odds[1][row].tolist(), strict=True)
                token = token._replace(odds=[*pairs][: 1 + request.top_logprobs])
            if (scored := self._prompt_odds.pop(number, None)) is not None:
                kept = 1 + (request.top_logprobs or 0)
                token = token._replace(prompt_odds=[own[:kept] for own in scored])
            if logits is not None and request.with_logits:
                token = token._replace(logits=np.array(logits[row]))
            try:
                if request.constraint:
                    request.constraint.consume(token.id)
                events.append(token)
            except InputError as error:
                events.append(Failure(number, error))
                self.cancel(number)
            if last:
                self._requests.pop(number, None)
        return events


def _pick(
    rows: Sequence[Request], plan: Plan, step: Step, held: jax.Array, scores: jax.Array
) -> jax.Array:
    if any(row.sampling.penalises for row in rows):
        penalties = np.array([row.sampling.repetition_penalty or 1 for row in rows], np.float32)
        scores = sampling.penalised(scores, penalties, *programs.seen_tokens(held, step))
    if any(row.constraint for row in rows):
        anything = np.ones(scores.shape[1], bool)
        allowed = [row.constraint.allowed() if row.constraint else anything for row in rows]
        scores = programs.restrict(scores, np.stack(allowed))
    positions = np.zeros(len(rows), np.int32)
    positions[: len(plan.groups)] = [span.start + 1 for span in plan.spans]
    keys = np.array([row.key for row in rows], np.uint32)
    return sampling.pick([row.sampling for row in rows], keys, positions, scores)
