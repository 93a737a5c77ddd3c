"""Comparing a skill's scores with those of its baselines, example by example."""

from collections.abc import Iterator, Mapping

import numpy as np

from cmfjax._io.files import Json
from cmfjax._numeric.stats import lower95, mean_interval, proportion
from cmfjax.gates.checks.scorers import Scorer

_TO_BEAT = ("backbone", "commonest", "copied_input", "other_prompt")


def asked(scores: np.ndarray) -> np.ndarray:
    return scores[~np.isnan(scores)]


def estimate(scores: np.ndarray, binary: bool) -> Json:
    return proportion(int(scores.sum()), len(scores)) if binary else mean_interval(scores)


def paired(gains: np.ndarray, binary: bool) -> Json:
    if binary:
        return {"gained": int((gains > 0).sum()), "lost": int((gains < 0).sum())}
    return {"improvement": mean_interval(gains)}


def is_clear(gains: np.ndarray, binary: bool) -> bool:
    """Whether the 95% interval of an advantage, paired by example, lies above zero."""
    if binary:
        return lower95(int((gains > 0).sum()), int((gains != 0).sum())) > 0.5
    return mean_interval(gains)["lower95"] > 0


def shortfalls(
    scores: Mapping[str, np.ndarray], scorer: Scorer, least: float | None, is_closed: bool
) -> Iterator[str]:
    """The rules that the skill fails. Among a closed set, the nearest example may be as good."""
    if least is not None and scores["routed"].mean() < least:
        yield "min_score"
    for baseline in (*_TO_BEAT, *(() if is_closed else ("nearest_example",))):
        if baseline in scores and not _beats(scores, baseline, scorer, scorer.margin):
            yield baseline
    if "without_context" in scores and not _beats(scores, "without_context", scorer, 0.5):
        yield "without_context"
    if is_closed and "nearest_example" in scores:
        worse = is_clear(scores["nearest_example"] - scores["skill"], scorer.binary)
        yield from ["below_nearest"] * worse


def _beats(scores: Mapping[str, np.ndarray], baseline: str, scorer: Scorer, margin: float) -> bool:
    """Clearly, and by that share of the baseline's distance from perfect answers."""
    gains, room = (asked(scores[side] - scores[baseline]) for side in ("routed", "expected"))
    return is_clear(gains, scorer.binary) and gains.mean() >= margin * room.mean()
