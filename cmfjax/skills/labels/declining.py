"""When a label head declines: its similarity, and the thresholds on that and on its confidence."""

import math

import numpy as np
from scipy import sparse

from cmfjax._numeric.stats import lower95
from cmfjax.errors import InputError
from cmfjax.routing.fitting.thresholds import MIN_RECALL
from cmfjax.routing.labels.head import NEIGHBOURS

_LEAST_DECLINED, _USUALLY_DECLINED = 0.002, 0.015
# Of the requests that a head may decline, this share is for being far from every label.
_FAR_SHARE = 0.9
# The share of a skill's prompts that its router tends to lose.
_ROUTER_MISSES = 0.02
_DAMPING, _BLOCK = 0.3, 1024


class ImpreciseError(InputError):
    """No threshold gives the precision that was asked for."""


def nearness(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's mean cosine to the nearest rows of other groups."""
    found = []
    for start in range(0, len(x), _BLOCK):
        rows = slice(start, start + _BLOCK)
        cosines = np.where(groups[rows, None] == groups, -1, x[rows] @ x.T)
        found.append(np.partition(cosines, -NEIGHBOURS, 1)[:, -NEIGHBOURS:].mean(1))
    return np.concatenate(found)


def allowance(x: np.ndarray, similarity: np.ndarray, slices: np.ndarray) -> np.ndarray:
    """A ridge regression from states to how far their slice's similarity lies below the mean."""
    if not slices.any():
        return np.zeros(x.shape[1], np.float32)
    lost = similarity.mean() - (np.bincount(slices, similarity) / np.bincount(slices))[slices]
    return sparse.linalg.lsqr(x, lost.astype(x.dtype), _DAMPING)[0]


def usual_share(gate_size: int) -> float:
    """Declining counts against recall, so a small gate can spare less of it."""
    noise = 3 * math.sqrt(MIN_RECALL * (1 - MIN_RECALL) / gate_size)
    spare = 1 - MIN_RECALL - _ROUTER_MISSES - noise
    return min(max(spare, _LEAST_DECLINED), _USUALLY_DECLINED)


def thresholds(
    confidence: np.ndarray,
    similarity: np.ndarray,
    right: np.ndarray,
    spare: float,
    gate_size: int,
    min_precision: float | None,
) -> dict[str, float]:
    least_similarity = float(np.quantile(similarity, _FAR_SHARE * spare, method="lower"))
    near = similarity >= least_similarity
    # Among near-certain answers, the least certain are no reason to decline.
    least_confidence = min(float(np.quantile(confidence[near], (1 - _FAR_SHARE) * spare)), 0.6)
    if min_precision is not None:
        least_confidence = _confidence_for(min_precision, confidence[near], right[near], gate_size)
    return {"min_confidence": least_confidence, "min_similarity": least_similarity}


def _confidence_for(
    precision: float, confidence: np.ndarray, right: np.ndarray, gate_size: int
) -> float:
    """The lowest threshold at which the lower bound of precision reaches `precision`.

    If it can, that bound also allows for the noise of a gate of `gate_size` examples.
    """
    order = np.argsort(-confidence)
    hits, answered = np.cumsum(right[order]), np.arange(1, len(order) + 1)
    for share in (min(gate_size / len(order), 1), 1):
        bounds = np.array(
            [lower95(k * share, n * share) for k, n in zip(hits, answered, strict=True)]
        )
        if (enough := np.flatnonzero(bounds >= precision)).size:
            return 0.0 if enough[-1] == len(order) - 1 else float(confidence[order[enough[-1]]])
    raise ImpreciseError(
        f"these examples can show a precision of at most {bounds.max():.3f}; "
        "add examples, or lower --min-precision"
    )
