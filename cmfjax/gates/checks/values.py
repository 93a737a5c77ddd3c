"""Whether a text has the right numbers, names and quoted strings, which chrF hardly notices."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from cmfjax.data import Row, builtin

_PATTERNS = {
    "quoted": r"""(?<=["“`])\w[^"“”`\n]{0,80}(?=["”`])|(?<=(?<!\w)')\w[^'\n]{0,80}(?='(?!\w))""",
    "address": r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+|https?://\S*\w",
    "number": r"[A-Za-z]*\d(?:[.,:/-]?\d|[A-Za-z])*",
    "name": r"(?<!\w)[^\W\d_a-z][^\W\d_]+",
}
_VALUE = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()))
_SENTENCE_START = re.compile(r"(^|[.!?:\n])\W*\Z")
_SUMMARY_RATIO = 3


class Values(NamedTuple):
    """What a right answer to one example does with them."""

    expected: str
    needed: list[str]
    unwanted: list[str]

    def are_right(self, answer: str) -> bool:
        if not all(_has(answer, value, re.IGNORECASE) for value in self.needed):
            return False
        if any(_has(answer, value) for value in self.unwanted):
            return False
        # In the same wording, values that have changed places say something else.
        own, wanted = (_split(text, self.needed) for text in (answer, self.expected))
        return own[::2] != wanted[::2] or own == wanted


def values_of(rows: Sequence[Row]) -> list[Values | None]:
    """None for an example that has no value to get wrong."""
    texts = [text for row in rows for text in (row.prompt, row.response or "")]
    ordinary = _everyday_words() | _lowercase_words(texts)
    found = [_taken_and_left(row, ordinary) for row in rows]
    taken_somewhere = {value.casefold() for taken, _ in found for value in taken}

    def of(row: Row, taken: list[str], left: list[str]) -> Values | None:
        expected = row.response or ""
        # A summary may choose other details, and a description name what its model passed over.
        is_summary = len(row.prompt) > _SUMMARY_RATIO * len(expected)
        unwanted = [v for v in left if not is_summary and v.casefold() not in taken_somewhere]
        return Values(expected, taken, unwanted) if taken or unwanted else None

    return [of(row, *own) for row, own in zip(rows, found, strict=True)]


def _taken_and_left(row: Row, ordinary: Collection[str]) -> tuple[list[str], list[str]]:
    prompt, expected = row.prompt, row.response or ""
    given, written = _values(prompt, ordinary), _values(expected, ordinary)
    shared = (v for v in given | written if all(_has(t, v, re.I) for t in (prompt, expected)))
    taken = [*shared]
    # The last number of an answer about numbers is its result.
    numbers = [[v for v, kind in own.items() if kind == "number"] for own in (given, written)]
    taken += [value for value in numbers[1][-1:] if numbers[0] and value not in taken]
    return taken, [value for value in given if value not in taken]


def _values(text: str, ordinary: Collection[str]) -> dict[str, str | None]:
    """The kind of each."""

    def is_value(found: re.Match[str]) -> bool:
        if found.lastgroup != "name":
            return True
        opens = _SENTENCE_START.search(text, max(found.start() - 8, 0), found.start())
        is_ordinary = found[0].lower() in ordinary and (opens or found[0].isupper())
        return found[0][0].isupper() and not is_ordinary

    return {found[0]: found.lastgroup for found in _VALUE.finditer(text) if is_value(found)}


def _bounded(value: str) -> str:
    """Not as part of a longer word or number. Other scripts put no space around either."""
    return rf"(?<![A-Za-z\d])(?<!\d[.,]){re.escape(value)}(?![A-Za-z\d]|[.,]\d)"


def _has(text: str, value: str, flags: int = 0) -> bool:
    return bool(re.search(_bounded(value), text, flags))


def _split(text: str, values: Sequence[str]) -> list[str]:
    any_value = "|".join(_bounded(value.lower()) for value in values) or "(?!)"
    return re.split(f"({any_value})", text.lower().strip())


def _lowercase_words(texts: Sequence[str]) -> set[str]:
    return {word for text in texts for word in re.findall(r"[^\W\d_]+", text) if word.islower()}


@cache
def _everyday_words() -> set[str]:
    return _lowercase_words([row.prompt for row in builtin.general_prompts()])
