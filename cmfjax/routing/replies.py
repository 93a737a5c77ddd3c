"""What a request gets back, whole or as it arrives."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from cmfjax import engine
from cmfjax._io.files import Json
from cmfjax.data.conversations import Request
from cmfjax.data.messages import ToolCall
from cmfjax.model.chat.demands import NO_DEMANDS, Demands
from cmfjax.model.chat.frame import Frame
from cmfjax.model.chat.reading import Parser, Piece, Reader
from cmfjax.model.chat.vocabulary import TextStream
from cmfjax.routing.policy import Decision

# Enough tokens for one whole character.
_CONTEXT = 4


@dataclass(frozen=True)
class Reply:
    text: str
    """The answer, without its thinking and its tool calls."""
    decision: Decision
    finish_reason: Literal["stop", "length", "tool_calls"] = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """All that were generated: thinking and the stop token count."""
    tool_calls: tuple[ToolCall, ...] = ()
    thinking: str | None = None

    def to_json(self) -> Json:
        names = ("finish_reason", "prompt_tokens", "completion_tokens", "thinking")
        calls = {"tool_calls": [call.to_json() for call in self.tool_calls]}
        own = {name: getattr(self, name) for name in names} | calls
        return {"text": self.text} | self.decision.to_json() | own


@dataclass(frozen=True)
class Job:
    """A routed request, ready for its lane. It is all that a decoder of your own needs."""

    decision: Decision
    lane: str | None
    """The skill whose weights run; None for the backbone."""
    frame: Frame
    request: Request
    """As the lane takes it: with a table's card, and without what was dropped."""
    ids: list[int]
    """The prompt, exactly as the lane runs it."""
    stored_answer: str | None = None
    """A table's answer. If there is one, nothing needs to be generated."""
    demands: Demands = NO_DEMANDS

    def reply(self, generated: Sequence[int] = ()) -> Reply:
        """From the ids that followed `ids`, with the stop token if there was one."""
        return ReplyStream(self, iter(generated)).reply()

    def pieces(self, generated: Iterator[int]) -> Iterator[Piece]:
        """The reply's thinking and text as the ids arrive. Tool calls are held back."""
        return ReplyStream(self, generated).pieces

    def for_logits(self, steps: int) -> engine.Request:
        """Greedy, and past any stop token. A stored answer has no logits, so the backbone runs."""
        ids = self.ids or self.frame.encode_prompt(self.request)
        return engine.Request(ids, steps + 1, self.lane, with_logits=True)


class Unfolding:
    """A reply while its tokens arrive."""

    def __init__(self, job: Job) -> None:
        self._job, self._generated, demands = job, list[int](), job.demands
        goes_on = demands.begun is not None or (demands.bare and job.lane is None)
        self._text = TextStream(job.frame.vocabulary, job.ids[-_CONTEXT:] if goes_on else ())
        is_stored = job.stored_answer is not None
        self._parser = Parser(Reader() if is_stored else job.frame.reader(job.request, demands))

    @property
    def is_over(self) -> bool:
        """Whether more tokens would add nothing."""
        return self._parser.is_over

    def add(self, token: int) -> list[Piece]:
        self._generated.append(token)
        return (
            [] if token in self._job.frame.stop_ids else self._parser.feed(self._text.add([token]))
        )

    def end(self) -> list[Piece]:
        rest = self._job.stored_answer or self._text.add([], final=True)
        return self._parser.feed(rest, final=True)

    def reply(self) -> Reply:
        job, answer = self._job, self._parser.answer
        has_stopped = self._generated and self._generated[-1] in job.frame.stop_ids
        is_cut = not (has_stopped or self.is_over or job.stored_answer is not None)
        calls = (c._replace(id=self._call_id(n)) for n, c in enumerate(answer.tool_calls))
        return Reply(
            answer.text,
            job.decision,
            "length" if is_cut else "tool_calls" if answer.tool_calls else "stop",
            len(job.ids),
            len(self._generated),
            tuple(calls),
            answer.thinking,
        )

    def _call_id(self, number: int) -> str:
        """The same on every run, and of the nine characters that some templates insist on."""
        whose = self._job.ids, self._generated, number
        return hashlib.sha256(repr(whose).encode()).hexdigest()[:9]


class ReplyStream(Iterator[str]):
    """Iterates over the answer's text. `pieces` gives the thinking too."""

    def __init__(self, job: Job, tokens: Iterator[int]) -> None:
        self._unfolding = Unfolding(job)
        self.pieces = self._pieces(tokens)

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces if piece.kind == "text")

    def reply(self) -> Reply:
        """The whole reply, after generating whatever is left."""
        for _ in self.pieces:
            pass
        return self._unfolding.reply()

    def _pieces(self, tokens: Iterator[int]) -> Iterator[Piece]:
        for token in tokens:
            yield from self._unfolding.add(int(token))
            if self._unfolding.is_over:
                break
        yield from self._unfolding.end()
