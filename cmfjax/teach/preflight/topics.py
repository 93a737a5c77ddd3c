"""Finding the built-in topics that overlap a skill's, by spelling, so that it takes seconds.

Only training and calibration prompts are read. The finding is advice: no gate prompt is dropped.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cmfjax.data import Row
from cmfjax.data.rows import distinct, shuffled
from cmfjax.routing.labels.spelling import spelling_features, weigh
from cmfjax.skills.labels.ridge import Balance, Points, solve

_FOLDS, _BUCKETS, _MOST_OWN = 5, 1 << 14, 1000
_BY_SPELLING = Balance(spelling=1.0, ridge=0.3)
_LEAST_PROMPTS, _LEAST_SHARE = 3, 0.3


def overlapping_topics(own: Sequence[Row], general: Sequence[Row]) -> list[str]:
    """Topics with many prompts that read as the skill's, even to a classifier that knew them."""
    rows = [*general, *shuffled(distinct(own))[:_MOST_OWN]]
    spelling = weigh(spelling_features([row.prompt for row in rows], _BUCKETS))[0]
    is_own, fold_of = np.arange(len(rows)) >= len(general), np.arange(len(rows)) % _FOLDS
    sides = np.where(is_own, np.float32(1), np.float32(-1))[:, None]
    points = Points(np.zeros_like(sides), spelling, sharpness=0)
    taken = solve(points, sides, fold_of, _BY_SPELLING).held_out[:, 0] > 0
    prompts = [general[index] for index in np.flatnonzero(taken & ~is_own).tolist()]
    sizes, counts = Counter(row.src for row in general), Counter(row.src for row in prompts)
    return sorted(t for t, n in counts.items() if n >= max(_LEAST_PROMPTS, _LEAST_SHARE * sizes[t]))


def overlap_advice(topics: Sequence[str], gates_on_built_in: bool) -> str | None:
    if not topics:
        return None
    flags = " ".join(f"--exclude-general {topic}" for topic in topics)
    risk = "G3 is likely to fail" if gates_on_built_in else "an audit on them is likely to fail"
    return (
        f"Built-in general prompts about {' and '.join(topics)} read like this skill's, so {risk}. "
        f"If the skill should take them, pass {flags}."
    )
