"""Who gave the responses of examples."""

from collections import Counter
from collections.abc import Iterable

from cmfjax.data.rows import Row

GIVEN, TEACHER, WRITTEN = "", "teacher", "written"
CORRECTION, FALLBACK, CONFIRMED = FROM_TRAFFIC = "correction", "fallback", "confirmed"
"""In the order in which they are trusted."""
AUTHORS = {
    GIVEN: "given by you",
    TEACHER: "model-labelled by the teacher",
    WRITTEN: "model-written and model-labelled by the teacher",
    CORRECTION: "corrected by people",
    FALLBACK: "model-labelled by the fallback",
    CONFIRMED: "answered locally and confirmed by people",
}
MODELS = (TEACHER, WRITTEN, FALLBACK)


def count_authors(rows: Iterable[Row]) -> dict[str, int]:
    counts = Counter(row.by for row in rows)
    return {by or "given": counts[by] for by in AUTHORS if counts[by]}


def describe_authors(counts: dict[str, int]) -> str:
    return ", ".join(f"{n} {AUTHORS.get(by, AUTHORS[GIVEN])}" for by, n in counts.items())


def whose_agreement(counts: dict[str, int]) -> str:
    """What a score on such rows measures agreement with."""
    by_models = [by in MODELS for by in counts]
    return "a teacher" if all(by_models) else "a teacher and people" if any(by_models) else "people"
