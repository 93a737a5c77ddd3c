"""How an answer is judged, for each kind of response."""

import json
import math
import numbers
import pkgutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from cmfjax._io.files import Json
from cmfjax._numeric.stats import proportion
from cmfjax.data import Row, responses
from cmfjax.data.answers import written_calls
from cmfjax.errors import InputError
from cmfjax.gates.checks.by_label import by_label, table
from cmfjax.gates.gate import Metric

METRICS = ("auto", "labels", "exact_match", "json", "chrf", "loss")


class ExactMatch:
    name = "exact_match"
    binary = True
    min_score: float | None = 0.5
    margin = 0.1
    """The share of a baseline's distance from perfect answers that a skill must make up."""
    gives_up = True
    """Whether an answer's first tokens can show it to be wrong."""

    def score(self, answer: str, row: Row) -> float:
        return float(answer == (row.response or "").strip())

    def room(self, longest: int) -> int:
        """Tokens to allow. One more than an answer needs, so that running on counts as wrong."""
        return longest + 1

    def is_lost(self, beginning: str, row: Row) -> bool:
        """Whether an answer that begins so scores 0 however it goes on."""
        return not (row.response or "").strip().startswith(beginning.rstrip("\ufffd").strip())

    def details(self, answers: Sequence[str], rows: Sequence[Row]) -> Json:
        return (
            by_label(answers, responses.answers(rows), None)
            if responses.repeats_often(rows)
            else {}
        )


class Labels(ExactMatch):
    name = "labels"

    def details(self, answers: Sequence[str], rows: Sequence[Row]) -> Json:
        return by_label(answers, responses.answers(rows), None)


class JsonMatch(ExactMatch):
    """Parsed values are compared, so spacing and the order of keys are free."""

    name = "json"

    def score(self, answer: str, row: Row) -> float:
        expected = _fields(row.response or "")
        return (
            super().score(answer, row) if expected is None else float(_fields(answer) == expected)
        )

    def room(self, longest: int) -> int:
        return longest * 5 // 4 + 8

    def is_lost(self, beginning: str, row: Row) -> bool:
        return super().is_lost(beginning[:1], row)

    def details(self, answers: Sequence[str], rows: Sequence[Row]) -> Json:
        given = [_fields(answer) for answer in answers]
        expected = [_fields(row.response or "") or set() for row in rows]
        pairs = [(found or set(), wanted) for found, wanted in zip(given, expected, strict=True)]

        def count(sets: Iterator[set]) -> Counter[str]:
            return Counter(_field_name(path) for fields in sets for path, _ in fields)

        counts = (
            count(f & w for f, w in pairs),
            count(f for f, _ in pairs),
            count(w for _, w in pairs),
        )
        right, found, wanted = (sum(each.values()) for each in counts)
        return {
            "valid_json": proportion(sum(fields is not None for fields in given), len(rows)),
            "field_f1": 2 * right / max(found + wanted, 1),
            "by_field": table(*counts),
        }


class CallMatch(JsonMatch):
    """Tool calls are compared as JSON: names and arguments, in order, and not the text beside."""

    gives_up = False

    def score(self, answer: str, row: Row) -> float:
        # JSON that merely looks like a call would reach the user as text.
        called = (bool(written_calls(text).tool_calls) for text in (answer, row.response or ""))
        alike = len({*called}) == 1
        return alike * super().score(_calls_as_json(answer), _expecting_json(row))

    def details(self, answers: Sequence[str], rows: Sequence[Row]) -> Json:
        made = sum(bool(written_calls(answer).tool_calls) for answer in answers)
        figures = super().details([*map(_calls_as_json, answers)], [*map(_expecting_json, rows)])
        return figures | {"tool_calls": proportion(made, len(rows))}


def _calls_as_json(text: str) -> str:
    calls = [
        {"name": call.name, "arguments": json.loads(call.arguments)}
        for call in written_calls(text).tool_calls
    ]
    return json.dumps(calls[0] if len(calls) == 1 else calls) if calls else text


def _expecting_json(row: Row) -> Row:
    return replace(row, response=_calls_as_json(row.response or ""))


class Chrf(ExactMatch):
    """Overlap of letter n-grams with the expected text, from 0 to 1."""

    name, binary, min_score, margin = "chrf", False, None, 0.05

    def __init__(self) -> None:
        from sacrebleu.metrics import CHRF  # slow to import

        self._chrf = CHRF()

    def score(self, answer: str, row: Row) -> float:
        return self._chrf.sentence_score(answer, [row.response or ""]).score / 100

    def room(self, longest: int) -> int:
        return max(longest * 3 // 2, 32)

    def is_lost(self, beginning: str, row: Row) -> bool:
        return False


class Custom(ExactMatch):
    binary, min_score = False, None

    def __init__(self, metric: Metric) -> None:
        self.name = f"custom:{getattr(metric, '__name__', type(metric).__name__)}"
        self._metric = metric

    def score(self, answer: str, row: Row) -> float:
        try:
            score = self._metric(answer, row)
        except Exception as error:
            said = f"{row.place}: the metric raised {error!r:.200} on the answer {answer!r:.80}"
            raise InputError(f"{said}; it should return 0 for a bad answer") from error
        if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
            raise InputError(f"{row.place}: the metric returned {score!r:.40}, not a finite number")
        return float(score)

    def room(self, longest: int) -> int:
        return max(2 * longest, 64)

    def is_lost(self, beginning: str, row: Row) -> bool:
        return False


Scorer = ExactMatch


def imported_metric(metric: str | Metric) -> Metric | None:
    """The user's own function, which may be named as `module:function`. None for one of ours."""
    if callable(metric) or ":" not in metric:
        return metric if callable(metric) else None
    sys.path.insert(0, here := str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(metric)
    except Exception as error:  # the module is the user's, and may raise anything
        raise InputError(f"the metric {metric} cannot be imported: {error!r}") from None
    finally:
        sys.path.remove(here)
    if not callable(found):
        raise InputError(f"the metric {metric} is not a function of (answer, row)")
    return found


def choose_scorer(metric: str | Metric, rows: Sequence[Row]) -> Scorer:
    """A loss does not judge answers, so under `loss` they still get a scorer of their own."""
    if metric in ("auto", "json", "loss") and responses.has_calls(rows):
        return CallMatch()
    if own := imported_metric(metric):
        return Custom(own)
    if metric not in METRICS:
        raise InputError(
            f"unknown metric {metric!r}; choose one of {', '.join(METRICS)}, or module:function"
        )
    for scorer in (Labels, ExactMatch, JsonMatch, Chrf):
        if metric == scorer.name:
            return scorer()
    if responses.is_json(rows):
        return JsonMatch()
    worded = responses.is_free_text(rows) or (
        metric == "loss" and not responses.repeats_often(rows)
    )
    return Chrf() if worded else ExactMatch()


def _fields(text: str) -> set[tuple[tuple, Any]] | None:
    """Each value in a JSON text, with its path. None if the text is not JSON."""

    def walk(path: tuple, value: Any) -> Iterator[tuple[tuple, Any]]:
        if value and isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk((*path, key), item)
        else:
            # As text, true differs from 1; as decimals, 1.0 equals 1.
            yield path, value if isinstance(value, Decimal) else json.dumps(value)

    try:
        return set(walk((), json.loads(text, parse_int=Decimal, parse_float=Decimal)))
    except (ValueError, RecursionError):
        return None


def _field_name(path: tuple) -> str:
    return "".join("[]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")
