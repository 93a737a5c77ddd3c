"""More examples of extraction, made by giving an example the values of others.

A model that meets one prompt three times learns its values by heart. With other values each time,
it learns to copy them.
"""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from cmfjax.data.answers import CALL, END_CALL
from cmfjax.data.conversations import features
from cmfjax.data.rows import Row

_FIELD = re.compile(r'(\w+)"?\s*[:=]\s*(?:"([^"\\]+)"|([^\s"{\[;,}][^"\\{\[;,}\n]*))')
_KEY_OR_MARK = re.compile(rf'{CALL}|{END_CALL}|"\w+":')
_TOOL = re.compile(r'"name": ?"[^"]+"(?=, ?"(?:arguments|parameters)")')
_SWAPPED_SHARE = 0.7
Span = tuple[int, int]


class _Value(NamedTuple):
    slot: tuple[str, bool]
    """Its key, and whether it is quoted."""
    text: str
    in_prompt: Span
    in_response: Span


def with_swapped_values(rows: Sequence[Row], passes: int, seed: int = 0) -> list[Row]:
    """`rows` that many times over. After the first pass, fields take other rows' values."""
    values, pools, rng = [*map(_copied_values, rows)], defaultdict(list), random.Random(seed)
    for value in (value for own in values for value in own):
        pools[value.slot].append(value.text)

    def swapped(row: Row, own: list[_Value]) -> Row:
        new = {v: rng.choice(pools[v.slot]) for v in own if rng.random() < _SWAPPED_SHARE}
        prompt = _spliced(row.prompt, {v.in_prompt: text for v, text in new.items()})
        response = _spliced(row.response or "", {v.in_response: text for v, text in new.items()})
        return replace(row, prompt=prompt, response=response)

    if not pools:
        return [*rows]
    return [*rows, *(swapped(*p) for _ in range(1, passes) for p in zip(rows, values, strict=True))]


def _copied_values(row: Row) -> list[_Value]:
    """None unless the response holds nothing else, which might depend on them."""
    response = _TOOL.sub(lambda tool: " " * len(tool[0]), row.response or "")
    rest = _KEY_OR_MARK.sub("", _FIELD.sub("", response))
    if re.search(r"\w", rest) or features([row.request]) & {"turns", "results"}:
        return []
    found = []
    for field in _FIELD.finditer(response):
        part = 2 if field[2] else 3
        places = [*re.finditer(rf"(?<!\w){re.escape(field[part])}(?!\w)", row.prompt)]
        if len(places) != 1:
            return []
        found.append(_Value((field[1], part == 2), field[part], places[0].span(), field.span(part)))
    spans = sorted(value.in_prompt for value in found)
    return found if all(a[1] <= b[0] for a, b in pairwise(spans)) else []


def _spliced(text: str, new: dict[Span, str]) -> str:
    for start, end in sorted(new, reverse=True):
        text = text[:start] + new[start, end] + text[end:]
    return text
