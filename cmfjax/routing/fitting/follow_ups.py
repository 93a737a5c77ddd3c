"""Learning what a skill's follow-ups and earlier turns look like, from its conversations."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.data.conversations import user_turns
from cmfjax.data.rows import distinct, distinct_requests, prompt_digest, shuffled
from cmfjax.routing import Lanes
from cmfjax.routing.earlier_turns import EarlierTurns
from cmfjax.routing.follow_ups import FollowUps

MIN_CONVERSATIONS = 6
_MOST_GENERAL, _SHRINKAGE, _MOST = 600, 0.3, 0.98


def continuing(lanes: Lanes, skill: str, rows: Sequence[Row]) -> list[Row]:
    """The conversations in which the router gives `skill` one of the earlier messages."""
    texts = [*dict.fromkeys(text for row in rows for text in user_turns(row.request))]
    taken = {t for t, d in zip(texts, lanes.decide(texts), strict=True) if d.skill == skill}
    return [row for row in distinct_requests(rows) if taken.intersection(user_turns(row.request))]


def fit_follow_ups(
    lanes: Lanes, skill: str, taught: Sequence[Row], others: np.ndarray
) -> FollowUps | None:
    """Other general prompts than the line saw set its threshold."""
    own = [row.prompt for row in distinct(continuing(lanes, skill, taught))]
    if len(own) < MIN_CONVERSATIONS:
        return None
    inside = _phi(lanes, own)
    direction, held = _discriminant(inside, others[::2]), others[1::2]
    midway = (inside.mean(0) + held.mean(0)) @ direction / 2
    threshold = max(midway, np.quantile(held @ direction, _MOST))
    return FollowUps(*lanes.phi_source, direction.tolist(), float(threshold))


def fit_earlier_turns(
    lanes: Lanes, skill: str, taught: Sequence[Row], others: np.ndarray
) -> EarlierTurns:
    """Nearly all turns like those taught stay familiar, even if general prompts then are too."""
    every = [Row(text) for row in distinct_requests(taught) for text in user_turns(row.request)]
    counts, texts = (
        Counter(row.digest for row in every),
        [r.prompt for r in shuffled(distinct(every))],
    )
    other = [t for t, d in zip(texts, lanes.decide(texts), strict=True) if d.skill != skill]
    repeated = sorted(digest for digest in map(prompt_digest, other) if counts[digest] > 1)
    if len(other) - len(repeated) < MIN_CONVERSATIONS:
        return EarlierTurns(repeated, None)
    inside = _phi(lanes, other)
    direction, held = _discriminant(inside[::2], others), inside[1::2]
    midway = (held.mean(0) + others.mean(0)) @ direction / 2
    threshold = min(midway, np.quantile(held @ direction, 1 - _MOST))
    return EarlierTurns(
        repeated, FollowUps(*lanes.phi_source, direction.tolist(), float(threshold))
    )


def _phi(lanes: Lanes, texts: Sequence[str]) -> np.ndarray:
    return lanes.phi(texts).astype(np.float64)


def general_phi(lanes: Lanes, general: Sequence[Row]) -> np.ndarray:
    """The `others` of both rules."""
    return _phi(lanes, [row.prompt for row in shuffled(distinct(general))[:_MOST_GENERAL]])


def _discriminant(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Fisher's, with the covariance shrunk."""
    spread = (np.cov(inside.T) + np.cov(outside.T)) / 2
    sphere = np.eye(len(spread)) * np.trace(spread) / len(spread)
    shrunk = (1 - _SHRINKAGE) * spread + _SHRINKAGE * sphere
    direction = np.linalg.solve(shrunk, inside.mean(0) - outside.mean(0))
    return (direction / np.linalg.norm(direction)).round(6)


def store_rules(file: cmf.CmfFile, skill: str, rules: Mapping[str, Json]) -> None:
    def store(header: Json) -> None:
        [record] = (record for record in header["skills"] if record["id"] == skill)
        record["origin"] |= rules

    cmf.update_header(file.path, store)
