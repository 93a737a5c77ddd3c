"""Near copies: prompts that share nearly all their words, numbers and ids aside.

They are one piece of evidence, however many there are.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from cmfjax.data.conversations import context
from cmfjax.data.rows import Row, normalise

_SHARED_WORDS, _SHARED_WEIGHT = 0.8, 0.5
_NUMBERED = re.compile(r"[#(\[]?(?<![a-z\d])[a-z]*\d[a-z\d-]*[)\]]?|\d+")
# Chinese, Japanese and Thai put no spaces between words.
_UNSPACED = re.compile(r"([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")
Words = frozenset[str]


def _words(row: Row) -> Words:
    text = _UNSPACED.sub(r" \1 ", _NUMBERED.sub(" ", normalise(row.prompt)))
    return frozenset(text.split() or [""])


class _Index:
    """Finds near copies among `wordings` without comparing every pair."""

    def __init__(self, wordings: Sequence[Words], weighs: bool) -> None:
        self._wordings, self._weighs, different = wordings, weighs, {*wordings}
        counts = Counter(word for words in different for word in words)
        self._weights = {w: math.log((len(different) + 1) / n) ** 2 for w, n in counts.items()}
        self._holders: dict[tuple[object, str], list[int]] = defaultdict(list)

    def add(self, index: int, kind: object) -> None:
        for word in self._rarest(index):
            self._holders[kind, word].append(index)

    def first_like(self, index: int, kind: object) -> int | None:
        """Of those that were added with the same `kind`."""
        held = {other for word in self._rarest(index) for other in self._holders[kind, word]}
        return next((other for other in sorted(held) if self._alike(index, other)), None)

    def _rarest(self, index: int) -> list[str]:
        """Two near copies always share one of these."""
        words = sorted(self._wordings[index], key=lambda word: (-self._weights[word], word))
        return words[: len(words) - math.floor(_SHARED_WORDS * len(words)) + 1]

    def _alike(self, first: int, second: int) -> bool:
        a, b = self._wordings[first], self._wordings[second]
        if len(a & b) < _SHARED_WORDS * len(a | b):
            return False
        # An instruction that many prompts repeat must not hide what differs between them.
        shared, every = (math.fsum(map(self._weights.__getitem__, w)) for w in (a & b, a | b))
        return not self._weighs or shared > _SHARED_WEIGHT * every


def _groups(rows: Sequence[Row], kinds: Sequence[object], weighs: bool) -> list[list[int]]:
    index, groups = _Index([*map(_words, rows)], weighs), dict[int, list[int]]()
    for place, kind in enumerate(kinds):
        if (first := index.first_like(place, kind)) is None:
            index.add(first := place, kind)
        groups.setdefault(first, []).append(place)
    return [*groups.values()]


def near_copies(rows: Sequence[Row], weighs: bool = False) -> list[list[int]]:
    """Indices in groups, each of one prompt and its near copies.

    With `weighs`, they must also share their rarer words.
    """
    return _groups(rows, [None] * len(rows), weighs)


def _lesson(row: Row) -> object:
    return context(row.request), normalise(row.response or "")


def families(rows: Sequence[Row]) -> list[list[int]]:
    """Like `near_copies`, of examples. One with another answer or context is a new trial."""
    return _groups(rows, [*map(_lesson, rows)], weighs=True)


def one_of_each_family(rows: Sequence[Row]) -> list[Row]:
    return [rows[first] for first, *_ in families(rows)]


def copies_of(known: Sequence[Row], rows: Sequence[Row]) -> list[Row]:
    """Those of `rows` whose answer a `known` example of their family gives away."""
    index = _Index([*map(_words, (*known, *rows))], weighs=True)
    for place, row in enumerate(known):
        index.add(place, _lesson(row))
    asked = enumerate(rows, len(known))
    return [row for place, row in asked if index.first_like(place, _lesson(row)) is not None]
