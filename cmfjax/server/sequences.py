"""One request while it is answered: what was asked, the tokens so far, and the settled text."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cmfjax._io.files import Json
from cmfjax.data.answers import Answer
from cmfjax.data.conversations import Request
from cmfjax.engine import Token
from cmfjax.routing import Decision, Lanes, Reply
from cmfjax.routing.replies import Job


class TokenOdds(NamedTuple):
    text: str
    logprob: float
    top: tuple["TokenOdds", ...] = ()


class Delta(NamedTuple):
    text: str
    thinking: str
    odds: TokenOdds | None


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
    """0 asks for the decision alone."""
    sampling: Json = field(default_factory=dict)
    """The fields of `Sampling` that the client set."""
    seed: int | None = None
    stop: tuple[str, ...] = ()
    schema: Json | None = None
    top_logprobs: int | None = None
    raw: bool = False
    """Whether the backbone continues the text as it is, with no chat frame."""
    hands_over: bool = False
    """Whether to stop at the decision if no skill takes it."""
    on_route: Callable[[Routing], object] = lambda _: None
    cancelled: threading.Event = field(default_factory=threading.Event)


class Sequence:
    def __init__(self, order: Order, job: Job) -> None:
        self.order, self.job = order, job
        self.generated: list[int] = []
        self._reader, self._sent = job.frame.reader(job.request), Answer("")

    def advance(self, picked: Token) -> Reply | None:
        """Send what a token settles. Returns the reply if that was the last."""
        frame, token = self.job.frame, picked.id
        self.generated.append(token)
        text, reply = frame.decode(self.generated), None
        if cuts := [text.index(stop) for stop in self.order.stop if stop in text]:
            answer = self._reader.read(text[: min(cuts)])
            counts = len(self.job.ids), len(self.generated)
            reply = Reply(answer.text, self.job.decision, "stop", *counts, thinking=answer.thinking)
        elif picked.last:
            reply = self.job.reply(self.generated)
        known = Answer(reply.text, reply.thinking) if reply else self._settled(text)
        fresh = (
            known.text[len(self._sent.text) :],
            (known.thinking or "")[len(self._sent.thinking or "") :],
        )
        self._sent = Answer(self._sent.text + fresh[0], (self._sent.thinking or "") + fresh[1])
        odds = None if token in frame.stop_ids else self._odds(picked)
        if any(fresh) or odds:
            self.order.emit(Delta(*fresh, odds))
        return reply

    def _settled(self, text: str) -> Answer:
        """Half a character, or the start of a stop string, is held back."""
        text = text.rstrip("\ufffd")
        starts = (
            n for stop in self.order.stop for n in range(1, len(stop)) if text.endswith(stop[:n])
        )
        return self._reader.settled(text[: len(text) - max(starts, default=0)])

    def _odds(self, picked: Token) -> TokenOdds | None:
        if picked.odds is None:
            return None
        decode = self.job.frame.vocabulary.decode
        own, *top = (TokenOdds(decode([index]), logprob) for index, logprob in picked.odds)
        return own._replace(top=tuple(top))
