"""Which system prompts a skill's examples had. Only digests are stored, as they may be private."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

from cmfjax._io.validation import Shape
from cmfjax.data.manners import task_words
from cmfjax.data.responses import few_are_unique

_COMMON = 0.8


class Systems(Shape):
    repeated: list[str]
    """The prompts, if they are a closed set."""
    common_words: list[str] | None
    """If most rows had one of their own: the words of the form that they share."""
    tasks: list[str]

    @classmethod
    def of(cls, texts: Sequence[str], rows: int) -> "Systems":
        if few_are_unique(texts, rows):
            return cls(repeated=sorted({*map(_digest, texts)}), common_words=None, tasks=[])
        counts = Counter(word for text in texts for word in _words(text))
        common = sorted(word for word in counts if counts[word] >= _COMMON * len(texts))
        return cls(repeated=[], common_words=common, tasks=sorted(task_words(" ".join(texts))))

    def include(self, text: str) -> bool:
        if self.common_words is None:
            return _digest(text) in self.repeated
        shared = _words(text).intersection(self.common_words)
        is_alike = len(shared) >= _COMMON * len(self.common_words)
        return is_alike and task_words(text).issubset(self.tasks)


def _digest(text: str) -> str:
    return hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:16]


def _words(text: str) -> set[str]:
    return {*map(_digest, re.findall(r"\w+", text.casefold()))}
