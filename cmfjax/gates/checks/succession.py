"""Showing that a new version is no worse than the one in service, example by example."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.data.authors import FROM_TRAFFIC, count_authors
from cmfjax.data.conversations import earlier_messages

MARGINS = {"all": 0.02, "first": 0.05}
"""The loss that each set must rule out. The first version's rows are judged apart, since wrong
feedback or a broken teacher also writes the rows that come later."""


class Side(NamedTuple):
    """One version's answers when pinned, their scores, and whether its router chose it."""

    answers: Sequence[str]
    scores: np.ndarray
    taken: np.ndarray

    @property
    def served(self) -> np.ndarray:
        return np.where(self.taken, self.scores, 0)


def compare_versions(rows: Sequence[Row], old: Side, new: Side) -> Json:
    is_first = np.array([row.by not in FROM_TRAFFIC for row in rows])
    sets = {"all": np.ones(len(rows), bool), "first": is_first}
    ways = {"pinned": (old.scores, new.scores), "routed": (old.served, new.served)}
    tests = [
        {"rows": name, "way": way} | _paired(before[own], after[own], MARGINS[name])
        for name, own in sets.items()
        for way, (before, after) in ways.items()
    ]
    # An answer that is no longer given counts as broken, and one that is now given as mended.
    change = np.where(new.served != old.served, new.served - old.served, new.scores - old.scores)

    def listed(sign: int) -> Iterator[Json]:
        for index in np.flatnonzero(np.sign(change) == sign).tolist():
            row = rows[index]
            before, after = (
                side.answers[index] + " (declined)" * (not side.taken[index]) for side in (old, new)
            )
            yield {
                "file": row.file,
                "line": row.line,
                "earlier": [message._asdict() for message in earlier_messages(row.request)],
                "prompt": row.prompt,
                "expected": row.response,
                "before": before,
                "after": after,
                "score_before": float(old.scores[index]),
                "score_after": float(new.scores[index]),
            }

    return {
        "n": len(rows),
        "authors": count_authors(rows),
        "tests": tests,
        "mended": [*listed(1)],
        "broke": [*listed(-1)],
        "pass": all(test["pass"] for test in tests),
    }


def _paired(before: np.ndarray, after: np.ndarray, margin: float) -> Json:
    """The mean gain must not be negative, and its one-sided 95% bound must lie within `margin`."""
    gains = after - before
    spread = special.stdtrit(len(gains) - 1, 0.95) * gains.std(ddof=1) / len(gains) ** 0.5
    gain, least = float(gains.mean()), float(gains.mean() - spread)
    return {
        "n": len(gains),
        "before": float(before.mean()),
        "after": float(after.mean()),
        "least_gain": least,
        "margin": margin,
        "pass": gain >= 0 and least >= -margin,
    }


def describe_succession(report: Json) -> str:
    def figures(test: Json) -> str:
        return (
            f"{test['way']} {test['before']:.3f} to {test['after']:.3f}, "
            f"a gain of at least {test['least_gain']:.3f}{'' if test['pass'] else ' (fails)'}"
        )

    pinned, routed, *first = report["tests"]
    text = f"On {report['n']} gate examples: {figures(pinned)}; {figures(routed)}."
    if first[0]["n"] < report["n"]:
        text += f" On the first version's {first[0]['n']}: {'; '.join(map(figures, first))}."
    return f"{text} {len(report['mended'])} were mended, and {len(report['broke'])} broke."
