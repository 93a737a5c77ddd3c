"""One prompt, and what makes two prompts the same."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

# Operators and brackets carry meaning, and so does a mark between two digits.
_INCIDENTAL_PUNCTUATION = re.compile(r"""(?<!\d)[.,;:!?'"]|[.,;:!?'"](?!\d)""")


@dataclass(frozen=True)
class Row:
    """A prompt, its wanted response if it has one, and where it came from."""

    prompt: str
    response: str | None = None
    lang: str = "?"
    src: str = "?"
    file: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        return f"{self.file} line {self.line}"

    @property
    def digest(self) -> str:
        return prompt_digest(self.prompt)


def normalise(prompt: str) -> str:
    """`prompt` without the case, spacing and punctuation that leave it the same request."""
    text = _INCIDENTAL_PUNCTUATION.sub("", unicodedata.normalize("NFKC", prompt).casefold())
    kept = (c for c in text if c.isascii() or not unicodedata.category(c).startswith("P"))
    return " ".join("".join(kept).split()) or prompt.strip()


def prompt_digest(prompt: str) -> str:
    return hashlib.sha256(normalise(prompt).encode()).hexdigest()[:32]


def distinct(rows: Iterable[Row]) -> list[Row]:
    """The first row of each prompt."""
    first: dict[str, Row] = {}
    for row in rows:
        first.setdefault(row.digest, row)
    return list(first.values())


def shuffled(rows: Iterable[Row]) -> list[Row]:
    """`rows` in an order fixed by their prompts, so that the first few are an even sample."""
    # Splits go by the digest's first digits, so this goes by its last.
    return sorted(rows, key=lambda row: row.digest[::-1])
