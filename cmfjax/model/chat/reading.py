"""Taking a generated reply apart. A whole one goes through the same parser as a stream."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import regex

from cmfjax.data.answers import END_THINK, THINK, Answer
from cmfjax.data.messages import ToolCall
from cmfjax.model.chat.notations import JSON, Notation, Parameters


class Piece(NamedTuple):
    kind: Literal["thinking", "text"]
    text: str


class ThinkTags(NamedTuple):
    opening: str
    closing: str
    padding: str = "\n"
    """What a model writes inside each."""


THINK_TAGS = (
    ThinkTags(THINK, END_THINK),
    ThinkTags("[THINK]", "[/THINK]", ""),
    ThinkTags("<|channel>thought", "<channel|>"),
)


@dataclass(frozen=True)
class Reader:
    """How to read the replies to one request."""

    tags: ThinkTags | None = None
    """None if no think block is expected, which makes such tags ordinary text."""
    opened: bool = False
    """Whether the prompt has begun that block."""
    tools: Collection[str] | None = ()
    """The tools that may be called; None for any."""
    parameters: Parameters = field(default_factory=dict)
    notation: Notation = JSON
    trailer: str = ""
    """What the template puts between a reply's text and its stop token."""
    stops: tuple[str, ...] = ()
    one_call: bool = False

    def read(self, text: str) -> Answer:
        return self.parsed(text).answer

    def parsed(self, text: str) -> "Parser":
        parser = Parser(self)
        parser.feed(text, final=True)
        return parser


class Parser:
    """It decides only what no later text can change, so no way of cutting a reply matters."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._final = reader, False
        self._state: Callable[[], bool] = self._in_opening if reader.tags else self._in_text
        self._notations = [*dict.fromkeys([reader.notation, JSON])]
        self._pieces: list[Piece] = []
        self._calls: list[ToolCall] = []
        self._unread = self._maybe_trailer = self._maybe_stop = ""
        self._kinds: set[str] = set()
        self._follows_call = False
        self.has_thought = False
        """Whether the reply began with a think block, even an empty one."""
        self.is_over = False
        """Whether a stop string, or the one call that was allowed, has ended it."""

    @property
    def answer(self) -> Answer:
        thinking, text = (
            "".join(piece.text for piece in self._pieces if piece.kind == kind)
            for kind in ("thinking", "text")
        )
        return Answer(text, thinking or None, tuple(self._calls))

    def feed(self, text: str, final: bool = False) -> list[Piece]:
        """The pieces that `text` settles. Calls are only in `answer`."""
        known, self._final, trailer = len(self._pieces), final, self._reader.trailer
        text = self._maybe_trailer + text
        sure = len(text.removesuffix(trailer)) if final else _before_start_of([trailer], text)
        self._unread, self._maybe_trailer = self._unread + text[:sure], text[sure:]
        while not self.is_over and self._state():
            pass
        if final:
            self._say("", ends=True)
        return self._pieces[known:]

    # Each state reads what it can, and says whether there may be more to do.

    def _in_opening(self) -> bool:
        assert self._reader.tags
        opening, text = self._reader.tags.opening, self._unread.lstrip()
        if opening.startswith(text) and not self._final:
            return False
        self.has_thought = self._reader.opened or text.startswith(opening)
        if self.has_thought:
            self._unread = text.removeprefix(opening)
        self._state = self._in_thought if self.has_thought else self._in_text
        return True

    def _in_thought(self) -> bool:
        assert self._reader.tags
        closing = self._reader.tags.closing
        text = self._unread if "thinking" in self._kinds else self._unread.lstrip()
        thought, closed, rest = text.partition(closing)
        if not (closed or self._final):
            thought = thought[: _before_start_of([closing], thought)]
        self._add(Piece("thinking", thought := thought.rstrip()))
        self._unread = rest if closed else text[len(thought) :]
        self._state = self._after_thought if closed else self._state
        return bool(closed)

    def _after_thought(self) -> bool:
        self._unread = self._unread.lstrip("\n")
        self._state = self._in_text if self._unread else self._state
        return bool(self._unread)

    def _in_text(self) -> bool:
        text, start, found = self._unread, 0, None
        may_call = self._reader.tools is None or self._reader.tools
        while may_call and start < len(text):
            if found := self._match(((n, n.first) for n in self._notations), start):
                break
            start += 1
        self._say(text[:start] if found else text)
        if not found or found[1].partial:
            self._unread = text[start:] if found else ""
            return False
        self._take(*found)
        return True

    def _after_call(self) -> bool:
        tried = [(notation, notation.later) for notation in self._notations]
        closer = self._reader.notation.closer
        found = self._match([*tried, (self._reader.notation, closer)], 0)
        if not self._unread or (found and found[1].partial):
            return False
        if not found:
            self._state = self._in_text
        elif found[1].re is closer:
            self._unread = self._unread[found[1].end() :]
        else:
            self._take(*found)
        return True

    def _match(
        self, patterns: Iterable[tuple[Notation, regex.Pattern]], start: int
    ) -> tuple[Notation, regex.Match] | None:
        matches = ((n, p.match(self._unread, start, partial=not self._final)) for n, p in patterns)
        return next(((notation, match) for notation, match in matches if match), None)

    def _take(self, notation: Notation, match: regex.Match) -> None:
        """A call that is malformed, or of a tool that was not offered, stays text."""
        call, tools = notation.call(match, self._reader.parameters), self._reader.tools
        self._unread, self._state = self._unread[match.end() :], self._in_text
        if call is None or (tools is not None and call.name not in tools):
            return self._say(match[0])
        self._say("", ends=True)
        if not self.is_over:
            self._calls.append(call)
            self._state, self._follows_call = self._after_call, True
            self.is_over = self._reader.one_call
        return None

    def _say(self, text: str, ends: bool = False) -> None:
        """`ends` says that this run of text does."""
        if self.is_over:
            return
        text, stops = self._maybe_stop + text, self._reader.stops
        sure = len(text) if ends else _before_start_of(stops, text)
        if found := [(text.index(s) + len(s), text.index(s)) for s in stops if s in text]:
            sure, self.is_over = min(found)[1], True
        text, self._maybe_stop = text[:sure], text[sure:]
        if self._follows_call and (text := text.lstrip()):
            text, self._follows_call = "\n" * ("text" in self._kinds) + text, False
        self._add(Piece("text", text))

    def _add(self, piece: Piece) -> None:
        if piece.text:
            self._pieces.append(piece)
            self._kinds.add(piece.kind)


def _before_start_of(tags: Iterable[str], text: str) -> int:
    """The length of `text`, less its longest ending that one of `tags` begins with."""

    def sizes(tag: str) -> Iterator[int]:
        return (size for size in range(1, len(tag) + 1) if text.endswith(tag[:size]))

    return len(text) - max((size for tag in tags for size in sizes(tag)), default=0)
