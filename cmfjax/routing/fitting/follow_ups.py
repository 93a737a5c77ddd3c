"""Learning what a skill's follow-ups look like, from the conversations that it was taught."""

from collections.abc import Sequence

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.data.conversations import user_turns
from cmfjax.data.rows import distinct, distinct_requests, shuffled
from cmfjax.routing import Lanes
from cmfjax.routing.follow_ups import FollowUps

MIN_CONVERSATIONS = 6
_MOST_GENERAL, _SHRINKAGE, _GENERAL_LEFT_OUT = 600, 0.3, 0.98


def continuing(lanes: Lanes, skill: str, rows: Sequence[Row]) -> list[Row]:
    """The conversations in which the router gives `skill` one of the earlier messages."""
    texts = [*dict.fromkeys(text for row in rows for text in user_turns(row.request))]
    taken = {t for t, d in zip(texts, lanes.decide(texts), strict=True) if d.skill == skill}
    return [row for row in distinct_requests(rows) if taken.intersection(user_turns(row.request))]


def fit_follow_ups(
    lanes: Lanes, skill: str, taught: Sequence[Row], general: Sequence[Row]
) -> FollowUps | None:
    """Linear discriminant analysis. Other general prompts than it saw set the threshold."""
    own = distinct(continuing(lanes, skill, taught))
    if len(own) < MIN_CONVERSATIONS:
        return None
    others = shuffled(distinct(general))[:_MOST_GENERAL]
    phi = lanes.phi([row.prompt for row in (*own, *others)]).astype(np.float64)
    inside, outside, held = phi[: len(own)], phi[len(own) :: 2], phi[len(own) + 1 :: 2]
    spread = (np.cov(inside.T) + np.cov(outside.T)) / 2
    sphere = np.eye(len(spread)) * np.trace(spread) / len(spread)
    shrunk = (1 - _SHRINKAGE) * spread + _SHRINKAGE * sphere
    direction = np.linalg.solve(shrunk, inside.mean(0) - outside.mean(0))
    direction = (direction / np.linalg.norm(direction)).round(6)
    midway = (inside.mean(0) + held.mean(0)) @ direction / 2
    threshold = max(midway, np.quantile(held @ direction, _GENERAL_LEFT_OUT))
    layer, prefix = lanes.phi_source
    return FollowUps(layer, prefix, direction.tolist(), float(threshold))


def store_follow_ups(file: cmf.CmfFile, skill: str, rule: FollowUps) -> None:
    def store(header: Json) -> None:
        [record] = (record for record in header["skills"] if record["id"] == skill)
        record["origin"]["follow_ups"] = rule.to_json()

    cmf.update_header(file.path, store)
