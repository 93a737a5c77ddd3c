"""Responses as labels: which spellings are one label, and how a row lists several."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from cmfjax.data.responses import answers, few_are_unique
from cmfjax.data.rows import Row

AS_JSON = "[]"
"""The `separator` of labels that come as a JSON list; and the label of an empty one."""
_SEPARATORS = (AS_JSON, ";", "|", "\n", ",")


@dataclass(frozen=True)
class Labelling:
    names: tuple[str, ...]
    separator: str | None = None
    """What stands between the labels of one row. None if a row has one."""

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Labelling":
        """Each label has its commonest spelling, and several stand in their usual order."""
        texts = answers(rows)
        separator = next((mark for mark in _SEPARATORS if _lists_labels(texts, mark)), None)
        spellings, places = defaultdict[str, Counter[str]](Counter), defaultdict[str, list](list)
        for parts in (_split(text, separator) for text in texts):
            for place, part in enumerate(parts):
                spellings[_fold(part)][part] += 1
                places[_fold(part)] += [place / (len(parts) - 1)] if len(parts) > 1 else []
        order = sorted(spellings, key=lambda key: (fmean(places[key] or [0]), key))
        if separator and separator != AS_JSON:
            spaced = re.findall(rf" ?{re.escape(separator)} ?", "\0".join(texts))
            [(separator, _)] = Counter(spaced).most_common(1)
        return cls(tuple(spellings[key].most_common(1)[0][0] for key in order), separator)

    def read(self, response: str) -> list[str]:
        """The labels of a response, in our spelling. One that is unknown keeps its own."""
        parts = _split(response.strip(), self.separator)
        known = (p if p in self._places else self._by_fold.get(_fold(p), p) for p in parts)
        return sorted(dict.fromkeys(known), key=lambda name: self._places.get(name, np.inf))

    def write(self, labels: Iterable[str]) -> str:
        if self.separator == AS_JSON:
            return json.dumps([name for name in labels if name != AS_JSON], ensure_ascii=False)
        return (self.separator or "").join(labels)

    def tidy(self, response: str) -> str:
        """A response as the skill would write it."""
        return self.write(self.read(response))

    def targets(self, rows: Sequence[Row]) -> np.ndarray:
        """`[len(rows), len(names)]`, of zeros and ones."""
        found = np.zeros((len(rows), len(self.names)), np.float32)
        for row, text in enumerate(answers(rows)):
            found[row, [self._places[name] for name in self.read(text) if name in self._places]] = 1
        return found

    def is_closed(self, rows: Sequence[Row]) -> bool:
        """Whether a new request would seldom need a label that `rows` lack."""
        return few_are_unique((name for t in answers(rows) for name in self.read(t)), len(rows))

    def other_spellings(self, rows: Sequence[Row]) -> dict[str, list[str]]:
        """By label, the other ways in which `rows` write it."""
        found = defaultdict(set)
        for text in {*answers(rows)}:
            for part in _split(text, self.separator):
                if (name := self._by_fold.get(_fold(part), part)) != part:
                    found[name].add(part)
        return {name: sorted(found[name]) for name in self.names if name in found}

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @cached_property
    def _by_fold(self) -> dict[str, str]:
        return {_fold(name): name for name in self.names}


def _fold(label: str) -> str:
    visible = (c for c in unicodedata.normalize("NFC", label) if unicodedata.category(c) != "Cf")
    return " ".join("".join(visible).casefold().split())


def _split(text: str, separator: str | None) -> list[str]:
    if separator is None:
        return [text]
    if separator != AS_JSON:
        return [part.strip() for part in text.split(separator.strip(" ")) if part.strip()] or [text]
    try:
        listed = json.loads(text)
    except (ValueError, RecursionError):
        return [text]
    if not isinstance(listed, list) or not all(type(item) in (str, int) for item in listed):
        return [text]
    return [part for item in listed if (part := str(item).strip())] or [AS_JSON]


def _lists_labels(texts: Sequence[str], separator: str) -> bool:
    """Not so "Returns, refunds" as one label, steps that may repeat, or a ranking."""
    lists = [[*map(_fold, _split(text, separator))] for text in {*texts}]
    several = [parts for parts in lists if len(parts) > 1]
    repeating = sum(len({*parts}) < len(parts) for parts in several)
    if len({*map(len, lists)}) < 2 or repeating > len(several) / 10:
        return False
    if separator == AS_JSON:
        return True
    alone, joined = {parts[0] for parts in lists if len(parts) == 1}, set().union(*several)
    return 2 * len(joined & alone) >= len(joined)
