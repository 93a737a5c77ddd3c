"""What a request gets back, whole or as it arrives."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from cmfjax import engine
from cmfjax._io.files import Json
from cmfjax.data.conversations import Request
from cmfjax.data.messages import ToolCall
from cmfjax.model.chat.frame import Frame
from cmfjax.model.chat.reading import Piece
from cmfjax.routing.policy import Decision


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

    def reply(self, generated: Sequence[int] = ()) -> Reply:
        """From the ids that followed `ids`, with the stop token if there was one."""
        if self.stored_answer is not None:
            return Reply(self.stored_answer, self.decision)
        answer = self.frame.answer(generated, self.request)
        stopped = len(generated) > 0 and generated[-1] in self.frame.stop_ids
        calls = (c._replace(id=self._call_id(n)) for n, c in enumerate(answer.tool_calls))
        return Reply(
            answer.text,
            self.decision,
            "length" if not stopped else "tool_calls" if answer.tool_calls else "stop",
            len(self.ids),
            len(generated),
            tuple(calls),
            answer.thinking,
        )

    def pieces(self, generated: Iterator[int]) -> Iterator[Piece]:
        """The reply's thinking and text as the ids arrive. Tool calls are held back."""
        if self.stored_answer is not None:
            return iter([Piece("text", self.stored_answer)])
        return self.frame.reader(self.request).pieces(self.frame.decode_stream(generated))

    def for_logits(self, steps: int) -> engine.Request:
        """Greedy, and past any stop token. A stored answer has no logits, so the backbone runs."""
        ids = self.ids or self.frame.encode_prompt(self.request)
        return engine.Request(ids, steps + 1, self.lane, with_logits=True)

    def _call_id(self, number: int) -> str:
        """The same on every run, and of the nine characters that some templates insist on."""
        return hashlib.sha256(repr((self.ids, number)).encode()).hexdigest()[:9]


class ReplyStream(Iterator[str]):
    """Iterates over the answer's text. `pieces` gives the thinking too."""

    def __init__(self, job: Job, tokens: Iterator[int]) -> None:
        self._job, self._generated = job, list[int]()
        self.pieces = job.pieces(self._recorded(tokens))

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces if piece.kind == "text")

    def reply(self) -> Reply:
        """The whole reply, after generating whatever is left."""
        for _ in self.pieces:
            pass
        return self._job.reply(self._generated)

    def _recorded(self, tokens: Iterator[int]) -> Iterator[int]:
        for token in tokens:
            self._generated.append(token)
            yield token
