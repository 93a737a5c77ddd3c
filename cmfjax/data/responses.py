"""What kind of answers a set of examples has. The method and the metric follow from it."""

import json
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cmfjax.data.answers import END_THINK, split_thinking, written_calls
from cmfjax.data.rows import Row

_SENTENCE_ENDS = (".", "!", "?", "。", "！", "？")
# The share of responses seen only once estimates how often a new request needs a new one.
_MOST_UNSEEN = 0.03


def answers(rows: Sequence[Row]) -> list[str]:
    return [(without_thinking(row).response or "").strip() for row in rows]


def without_thinking(row: Row) -> Row:
    """Only the answer is judged, and not how it was reached."""
    if END_THINK not in (row.response or ""):
        return row
    return replace(row, response=split_thinking(row.response or "")[1])


def has_calls(rows: Sequence[Row]) -> bool:
    return any(written_calls(text).tool_calls for text in answers(rows))


def is_closed_set(rows: Sequence[Row]) -> bool:
    return few_are_unique(answers(rows), len(rows))


def few_are_unique(texts: Iterable[str], rows: int) -> bool:
    return sum(count == 1 for count in Counter(texts).values()) <= _MOST_UNSEEN * rows


def repeats_often(rows: Sequence[Row]) -> bool:
    """A looser test than `is_closed_set`, for a small sample in which labels may come once."""
    return len(set(answers(rows))) <= len(rows) / 2


def is_json(rows: Sequence[Row]) -> bool:
    return sum(json_container(text) is not None for text in answers(rows)) >= 0.9 * len(rows)


def is_free_text(rows: Sequence[Row]) -> bool:
    if repeats_often(rows) or is_json(rows) or has_calls(rows):
        return False
    texts = answers(rows)
    sentences = sum(text.endswith(_SENTENCE_ENDS) for text in texts)
    return statistics.median(map(len, texts)) > 80 or sentences >= len(texts) / 2


def json_container(text: str) -> dict | list | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None
