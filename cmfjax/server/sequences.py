"""One request while it is answered: what was asked, the tokens so far, and the settled text."""

import math
import secrets
import string
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cmfjax._io.files import Json
from cmfjax.data.conversations import Request, last_text
from cmfjax.engine import Token
from cmfjax.engine.schemas import Voice, bytes_of
from cmfjax.model import ModelConfig
from cmfjax.model.chat.demands import NO_DEMANDS, Demands
from cmfjax.model.chat.reading import Piece
from cmfjax.routing import Decision, Lanes, Reply
from cmfjax.routing.replies import Job, Unfolding

_ID, _LEAST_SHARE = [string.ascii_letters + string.digits] * 9, 1e-30


class TokenOdds(NamedTuple):
    data: bytes
    logprob: float | None
    """None for a prompt's first token."""
    top: tuple["TokenOdds", ...] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Delta(NamedTuple):
    text: str
    thinking: str = ""
    odds: tuple[TokenOdds, ...] = ()


class Routing(NamedTuple):
    lanes: Lanes
    decision: Decision
    shadow_target: str | None
    """Where it would go if the skills in quarantine were active, if that is asked."""


Event = Decision | Delta | Reply | Exception
"""A decision comes first, unless there is an error. A reply or an error comes last."""


@dataclass(frozen=True, eq=False)
class Order:
    request: Request
    emit: Callable[[Event], object]
    route: str = "auto"
    max_tokens: int | None = None
    """None for all that the context has room for."""
    sampling: Json = field(default_factory=dict)
    """The fields of `Sampling` that the client set."""
    seed: int | None = None
    demands: Demands = NO_DEMANDS
    top_logprobs: int | None = None
    ids: tuple[int, ...] = ()
    """A bare prompt's own tokens, if the client sent those."""
    echo: bool = False
    salt: str = ""
    routes_only: bool = False
    hands_over: bool = False
    """Whether to stop at the decision if no skill takes it."""
    on_route: Callable[[Routing], object] = lambda _: None
    cancelled: threading.Event = field(default_factory=threading.Event)


class Sequence:
    def __init__(self, order: Order, job: Job, config: ModelConfig) -> None:
        self.order, self.job, self._voice = order, job, Voice(config, job.frame)
        self._unfolding, self._has_begun = Unfolding(job), False
        if order.top_logprobs is not None and job.stored_answer is None:
            bytes_of(self._voice, 0)  # the first call is slow, and must not hold up a step

    def advance(self, picked: Token) -> Reply | None:
        """Send what a token settles. Returns the reply if that was the last."""
        order, unfolding = self.order, self._unfolding
        if not self._has_begun:
            self._begin(picked.prompt_odds)
        if order.max_tokens == 0:
            return unfolding.reply()
        pieces = unfolding.add(picked.id)
        if is_last := picked.last or unfolding.is_over:
            pieces += unfolding.end()
        is_scored = picked.odds and (order.echo or picked.id not in self.job.frame.stop_ids)
        self._send(pieces, (self._odds(picked.odds or []),) if is_scored else ())
        return self._reply() if is_last else None

    def stored(self) -> Reply:
        """A label is one token, with its calibrated probability. Other answers are certain."""
        odds, choice = tuple[TokenOdds, ...](), self.job.decision.choice
        if (count := self.order.top_logprobs) is not None:
            answer = self.job.stored_answer or ""
            ranked = [(answer, 1.0)]
            if choice and self.job.decision.skill:
                ranked = [(choice.label, choice.confidence), *choice.runners_up]
            top = [TokenOdds(text.encode(), math.log(max(p, _LEAST_SHARE))) for text, p in ranked]
            odds = (TokenOdds(answer.encode(), top[0].logprob, tuple(top[:count])),)
        self._begin(None)
        self._send(self._unfolding.end(), odds)
        return self._reply()

    def _begin(self, scored: list[list[tuple[int, float]]] | None) -> None:
        self._has_begun, odds = True, tuple[TokenOdds, ...]()
        if scored is not None:
            odds = TokenOdds(bytes_of(self._voice, self.job.ids[0]), None), *map(self._odds, scored)
        if self.order.echo:
            self.order.emit(Delta(last_text(self.order.request), "", odds))

    def _send(self, pieces: list[Piece], odds: tuple[TokenOdds, ...]) -> None:
        texts = ("".join(p.text for p in pieces if p.kind == kind) for kind in ("text", "thinking"))
        if pieces or odds:
            self.order.emit(Delta(next(texts), next(texts), odds))

    def _reply(self) -> Reply:
        """Clients keep calls by their ids, so even the same reply gets new ones."""
        reply = self._unfolding.reply()
        calls = (c._replace(id="".join(map(secrets.choice, _ID))) for c in reply.tool_calls)
        return replace(reply, tool_calls=tuple(calls))

    def _odds(self, ranked: list[tuple[int, float]]) -> TokenOdds:
        own, *top = (TokenOdds(bytes_of(self._voice, index), logprob) for index, logprob in ranked)
        return own._replace(top=tuple(top))
