"""Taking a generated reply apart, whole or as it arrives."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from cmfjax.data.answers import END_THINK, THINK, Answer, split_thinking
from cmfjax.model.chat.calls import CallSyntax, before_any_call, read_calls


class Piece(NamedTuple):
    kind: Literal["thinking", "text"]
    text: str


@dataclass(frozen=True)
class Reader:
    """Reads the replies to one request."""

    thinks: bool = False
    """Whether a think block is expected. If not, its tags are ordinary text."""
    opened: bool = False
    """Whether the prompt has begun that block."""
    tools: Collection[str] | None = ()
    """The tools that may be called; None for any."""
    syntax: CallSyntax | None = None
    trailer: str = ""
    """What the template puts between a reply's text and its stop token."""

    def read(self, text: str) -> Answer:
        thinking, rest = self._split(text.removesuffix(self.trailer))
        answer = read_calls(rest, self.syntax, self.tools) if self._may_call else Answer(rest)
        return replace(answer, thinking=thinking or None)

    def has_thought(self, text: str) -> bool:
        """Whether `text` begins with a think block, even an empty one."""
        return self._split(text)[0] is not None

    def pieces(self, texts: Iterable[str]) -> Iterator[Piece]:
        """Pieces that add up to the thinking and the text that `read` gives for all of `texts`."""
        seen, sent = "", [0, 0]

        def fresh(answer: Answer) -> Iterator[Piece]:
            wholes = (Piece("thinking", answer.thinking or ""), Piece("text", answer.text))
            for index, (kind, whole) in enumerate(wholes):
                if len(whole) > sent[index]:
                    yield Piece(kind, whole[sent[index] :])
                    sent[index] = len(whole)

        for text in texts:
            seen += text
            yield from fresh(self.settled(seen))
        yield from fresh(self.read(seen))

    @property
    def _may_call(self) -> bool:
        return self.tools is None or bool(self.tools)

    def _split(self, text: str) -> tuple[str | None, str]:
        return split_thinking(text, self.opened) if self.thinks else (None, text)

    def settled(self, text: str) -> Answer:
        """What no later text can change."""
        if self.thinks and THINK.startswith(text.lstrip()):
            return Answer("")
        text = _without_start_of(self.trailer, text)
        if self.thinks and END_THINK not in text:
            text = _without_start_of(END_THINK, text)
        thinking, rest = self._split(text)
        if not self._may_call:
            return Answer(rest, thinking)
        # Under a syntax of its own, a call may begin with any character.
        return Answer("" if self.syntax else before_any_call(rest), thinking)


def _without_start_of(tag: str, text: str) -> str:
    sizes = (size for size in range(len(tag), 0, -1) if text.endswith(tag[:size]))
    return text[: len(text) - next(sizes, 0)]
