"""Edge conditions: `p`, `!p`, `p exists`, `p == v` and `p != v`."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from cmfjax._io.files import Json
from cmfjax.replay.values.comparison import ABSENT

_PATH = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_COMPARISON = re.compile("==|!=")


@dataclass(frozen=True)
class Condition:
    text: str
    path: tuple[str, ...]
    test: str
    literal: Any = field(default=None, compare=False)

    def holds(self, context: Json) -> bool:
        value: Any = context
        for segment in self.path:
            value = value.get(segment, ABSENT) if isinstance(value, dict) else ABSENT
        if self.test == "exists":
            return value is not ABSENT
        if self.test in ("==", "!="):
            equal = type(value) is type(self.literal) and value == self.literal
            return equal == (self.test == "==")
        return (value is not ABSENT and bool(value)) == (self.test == "true")


def parse_condition(text: str) -> Condition:
    """Raises ValueError with the reason, for the caller to say where."""
    text = text.strip()
    if comparison := _COMPARISON.search(text):
        path, literal = _path(text[: comparison.start()]), _literal(text[comparison.end() :])
        return Condition(text, path, comparison[0], literal)
    if text.endswith(" exists"):
        return Condition(text, _path(text.removesuffix(" exists")), "exists")
    return Condition(text, _path(text.removeprefix("!")), "false" if text[:1] == "!" else "true")


def _path(text: str) -> tuple[str, ...]:
    if not _PATH.fullmatch(text := text.strip()):
        raise ValueError(
            f"{text!r} is not a path, which is letters, digits, _ and - with dots between its parts"
        )
    return tuple(text.split("."))


def _literal(text: str) -> Any:
    try:
        value = json.loads(text.strip())
    except (ValueError, RecursionError):
        value = math.nan
    if isinstance(value, dict | list) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"{text.strip()!r} is not a JSON string, number, boolean or null")
    return value
