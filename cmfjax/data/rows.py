"""One prompt, and what makes two prompts the same."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property

from cmfjax.data.conversations import Conversation, Request, as_conversation, context
from cmfjax.data.messages import AnyMessage

# Operators and brackets carry meaning, and so does a mark between two digits.
_INCIDENTAL_PUNCTUATION = re.compile(r"""(?<!\d)[.,;:!?'"]|[.,;:!?'"](?!\d)""")
_LIST_MARKS = re.compile(r"^\s*(?:(?:[-*+>•–—]|\d{1,4}[.)])\s+)+")


@dataclass(frozen=True)
class Row:
    """A prompt, its wanted response if it has one, and where it came from."""

    prompt: str
    response: str | None = None
    lang: str = "?"
    src: str = "?"
    file: str = ""
    line: int = 0
    by: str = field(default="", kw_only=True)
    """Who gave the response, as a key of `data.authors.AUTHORS`. Empty for the user's own file."""

    @property
    def place(self) -> str:
        return f"{self.file} line {self.line}"

    @cached_property
    def digest(self) -> str:
        """Of the user's last message alone, since that is all that the router reads."""
        return prompt_digest(self.prompt)

    @property
    def request(self) -> Request:
        """All that the model is given."""
        return self.prompt

    def asking(self, request: Request) -> "Row":
        """This row with another request."""
        own = {part.name: getattr(self, part.name) for part in fields(Row)}
        around = vars(as_conversation(request)).copy()
        own["prompt"] = around.pop("text")
        return ConversationRow(**own, **around) if context(request) else Row(**own)


@dataclass(frozen=True)
class ConversationRow(Row):
    """A row whose prompt is the last message of a conversation."""

    earlier: tuple[AnyMessage, ...] = ()
    later: tuple[AnyMessage, ...] = ()
    tools: tuple[str, ...] = ()
    template_arguments: str = "{}"

    @property
    def request(self) -> Conversation:
        return Conversation(
            self.earlier, self.prompt, self.later, self.tools, self.template_arguments
        )


def normalise(prompt: str) -> str:
    """`prompt` without the case, spacing and marks that leave it the same request."""
    visible = "".join(c for c in prompt if c.isascii() or unicodedata.category(c) != "Cf")
    return _fold(_LIST_MARKS.sub("", visible)) or _fold(prompt)


def _fold(prompt: str) -> str:
    text = _INCIDENTAL_PUNCTUATION.sub("", unicodedata.normalize("NFKC", prompt).casefold())
    kept = (c for c in text if c.isascii() or not unicodedata.category(c).startswith("P"))
    return " ".join("".join(kept).split()) or prompt.strip()


def prompt_digest(prompt: str) -> str:
    return hashlib.sha256(normalise(prompt).encode()).hexdigest()[:32]


def stored_digests(row: Row) -> set[str]:
    """The first sidecars digested a prompt with its invisible characters and list marks."""
    return {row.digest, hashlib.sha256(_fold(row.prompt).encode()).hexdigest()[:32]}


def distinct(rows: Iterable[Row]) -> list[Row]:
    """The first row of each prompt."""
    first: dict[str, Row] = {}
    for row in rows:
        first.setdefault(row.digest, row)
    return list(first.values())


def distinct_requests(rows: Iterable[Row]) -> list[Row]:
    """Like `distinct`, but one message in two conversations makes two requests."""
    first: dict[object, Row] = {}
    for row in rows:
        first.setdefault((context(row.request), row.digest), row)
    return list(first.values())


def repeats(rows: Iterable[Row]) -> tuple[int, list[list[int]]]:
    """How many rows repeat an earlier one, and the lines of each request whose responses differ."""
    by_request = defaultdict(list)
    for row in rows:
        by_request[context(row.request), row.digest].append(row)
    repeated, conflicts = 0, []
    for group in by_request.values():
        responses = {normalise(row.response or "") for row in group}
        repeated += len(group) - len(responses)
        if len(responses) > 1:
            conflicts.append([row.line for row in group])
    return repeated, conflicts


def decided_by_context(rows: Sequence[Row]) -> list[Row]:
    """Those whose last message gets other responses under other contexts, and one under each."""
    said: dict[str, dict[object, set[str]]] = defaultdict(lambda: defaultdict(set))
    for row in rows:
        said[row.digest][context(row.request)].add(normalise(row.response or ""))
    decided = {
        digest
        for digest, by_context in said.items()
        if len(set().union(*by_context.values())) > 1
        and all(len(own) == 1 for own in by_context.values())
    }
    return [row for row in rows if row.digest in decided]


def shuffled(rows: Iterable[Row]) -> list[Row]:
    """`rows` in an order fixed by their prompts, so that the first few are an even sample."""
    # The built-in prompts are split by the digest's first digits, so this goes by its last.
    return sorted(rows, key=lambda row: row.digest[::-1])
