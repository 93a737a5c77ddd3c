"""Fitting a label head. Cross-validation sets its mix, its confidence and when it declines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse, special

from cmfjax._io.files import Json
from cmfjax._io.progress import Progress, silent
from cmfjax._numeric.stats import lower95, proportion
from cmfjax.data import Row, responses
from cmfjax.data.variants import Variant
from cmfjax.errors import InputError
from cmfjax.routing.fitting.thresholds import MIN_RECALL
from cmfjax.routing.labels.spelling import spelling_features
from cmfjax.skills.labels.discriminants import Spread, by_state, fit_lexicon, weigh
from cmfjax.skills.labels.neighbours import Remembered

_FOLDS, _BUCKETS = 5, 1 << 14
_SHRINKAGES = (0.1, 0.3, 0.6)
_LEAST_DECLINED = 0.002
# Of the requests that a head may decline, this share is for being far from every label.
_FAR_SHARE = 0.9
# The share of a skill's prompts that its router tends to lose.
_ROUTER_MISSES = 0.02
# In units of the spread of what each is added to.
_LEAD_WEIGHT, _FAMILIARITY_WEIGHT = 0.5, 0.5
# Of the similarity that a slice loses on average.
_ALLOWED_SHARE = 0.9


@dataclass(frozen=True)
class FittedHead:
    tensors: dict[str, np.ndarray]
    settings: Json
    """The record's own fields, except those that say how states are read."""
    measured: Json
    """Out of fold, but the search saw them, so a little optimistic."""


def fit_head(
    rows: Sequence[Row],
    states: np.ndarray,
    gate_size: int,
    min_precision: float | None = None,
    progress: Progress = silent,
    variants: Sequence[Variant] = (),
    near_misses: np.ndarray | None = None,
    decline_share: float | None = None,
) -> FittedHead:
    """`states` are those of `rows`, and then of `variants`, which set no threshold and no figure.

    `gate_size` is the number of examples on which recall and precision will be judged. It chooses
    the share to decline, unless `decline_share` does. `near_misses` are states too.
    """
    count_given, texts = len(rows), [row.prompt for row in rows] + [v.text for v in variants]
    rows, given = [*rows, *(v.row for v in variants)], slice(count_given)
    names, labels = np.unique(responses.answers(rows), return_inverse=True)
    if len(names) < 2:
        raise InputError("a label skill needs at least two different responses")
    spelling, count = spelling_features(texts, _BUCKETS), len(names)
    fold_of = _folds(rows, labels)
    dense, cosines = np.zeros((2, len(_SHRINKAGES), len(rows), count))
    lexical = np.zeros((len(rows), count))
    folds = []
    for fold in np.unique(fold_of):
        kept, held = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
        spread = Spread.of(states[kept], labels[kept], count)
        folds.append((spread, kept, held))
        for n, shrinkage in enumerate(_SHRINKAGES):
            dense[n, held], cosines[n, held] = by_state(spread.whitening(shrinkage), states[held])
        words = fit_lexicon(spelling[kept], labels[kept], count)
        lexical[held] = weigh(spelling[held], words["rarity"]) @ words["lexicon"]
        progress("Fitting the label head", int(fold) + 1, _FOLDS)

    mixes = [_best_mix(np.stack([scores, lexical], -1)[given], labels[given]) for scores in dense]
    best = int(np.argmin([loss for loss, _ in mixes]))
    logits = np.stack([dense[best], lexical], -1) @ mixes[best][1]
    tensors = Spread.of(states, labels, count).whitening(_SHRINKAGES[best])
    tensors |= fit_lexicon(spelling, labels, count)

    cosine = cosines[best, np.arange(len(rows)), logits.argmax(1)]
    lead = np.diff(np.sort(logits)[:, -2:])[:, 0]
    weight = _LEAD_WEIGHT * cosine[given].std() / (lead[given].std() + 1e-9)
    similarity, x = cosine + weight * lead, (states - tensors["centre"]) * tensors["scales"]

    remembered = Remembered.of(states, states[:0] if near_misses is None else near_misses)
    familiar = np.zeros(len(rows))
    for spread, kept, held in folds:
        parts = spread.whitening(_SHRINKAGES[best])
        familiar[held] = remembered.familiarity(parts, states[held], kept)
    pull = _FAMILIARITY_WEIGHT * similarity[given].std() / (familiar[given].std() + 1e-9)
    similarity += pull * familiar
    known = remembered.tensors(tensors, float(pull))

    slices = [""] * count_given + [v.slice for v in variants]
    allowance = _allowance(x, similarity, np.unique(slices, return_inverse=True)[1])
    tensors |= known | {"mix": np.append(mixes[best][1], weight), "allowance": allowance}

    similarity, labels = (similarity + x @ allowance)[given], labels[given]
    confidence, right = special.softmax(logits[given], 1).max(1), logits[given].argmax(1) == labels
    spare = _spare(gate_size) if decline_share is None else decline_share
    limits = _thresholds(confidence, similarity, right, spare, gate_size, min_precision)
    answered = (confidence >= limits["min_confidence"]) & (similarity >= limits["min_similarity"])
    sizes = {"rank": len(tensors["basis"]), "buckets": _BUCKETS}
    sizes |= {name: len(values) for name, values in known.items()}
    measured = {
        "labels": count,
        "fewest_examples": int(np.bincount(labels).min()),
        "shrinkage": _SHRINKAGES[best],
        "accuracy": proportion(int(right.sum()), len(right)),
        "mean_confidence": float(confidence.mean()),
        "coverage": float(answered.mean()),
        "precision": proportion(int(right[answered].sum()), int(answered.sum())),
    }
    settings = {"names": names.tolist(), **sizes, **limits, "min_precision": min_precision}
    return FittedHead(tensors, settings, measured)


def _folds(rows: Sequence[Row], labels: np.ndarray) -> np.ndarray:
    """Each label is spread evenly, and the spellings of one prompt stay together."""
    fold_by_digest: dict[str, int] = {}
    for _, digest in sorted(zip(labels.tolist(), (row.digest for row in rows), strict=True)):
        fold_by_digest.setdefault(digest, len(fold_by_digest) % _FOLDS)
    return np.array([fold_by_digest[row.digest] for row in rows])


def _best_mix(scores: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The weights of `scores` `[N, K, 2]` under which the labels are likeliest, and that loss."""
    spread = scores.std(1).mean(0) + 1e-9
    x, count = scores / spread, scores.shape[1]
    # One imagined mistake keeps the weights finite when every example is right.
    targets = (np.eye(count)[labels] * len(labels) + 1 / count) / (len(labels) + 1)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(x @ weights, 1)
        return -(logs * targets).sum(), np.einsum("nk,nkm->m", np.exp(logs) - targets, x)

    found = optimize.minimize(loss, np.ones(2), jac=True, bounds=[(0, None)] * 2)
    return float(found.fun), found.x / spread


def _allowance(x: np.ndarray, similarity: np.ndarray, slices: np.ndarray) -> np.ndarray:
    """A ridge regression from states to how far their slice's similarity lies below the mean."""
    if not slices.any():
        return np.zeros(x.shape[1], np.float32)
    lost = similarity.mean() - (np.bincount(slices, similarity) / np.bincount(slices))[slices]
    return _ALLOWED_SHARE * sparse.linalg.lsqr(x, lost.astype(x.dtype), math.sqrt(len(x)))[0]


def _spare(gate_size: int) -> float:
    """Declining counts against recall, so by default it takes what G3 can safely spare."""
    noise = 3 * math.sqrt(MIN_RECALL * (1 - MIN_RECALL) / gate_size)
    return max(1 - MIN_RECALL - _ROUTER_MISSES - noise, _LEAST_DECLINED)


def _thresholds(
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
    raise InputError(
        f"these examples can show a precision of at most {bounds.max():.3f}; "
        "add examples, or lower --min-precision"
    )
