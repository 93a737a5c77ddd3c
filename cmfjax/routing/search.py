"""Finding the router's layer, rank, margin and novelty limit by cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from cmfjax.progress import Progress, silent
from cmfjax.routing.decision import Router, Scores, decide_all
from cmfjax.routing.descriptors import Descriptor
from cmfjax.routing.separation import Separation
from cmfjax.routing.thresholds import (
    NEAR_MISS,
    Goal,
    best_novelty_limit,
    best_temperature,
    best_threshold,
    leads,
)

_FOLDS = 5
_RANKS, _PULLS = (16, 64, 128), (0.75, 1.5, 4.0, 16.0)


@dataclass(frozen=True)
class Fixed:
    """Settings that the user chose. The search finds the others."""

    rank: int | None = None
    margin: float | None = None
    target_fpr: float | None = None
    """The share of skill prompts that the novelty test may turn away."""


@dataclass(frozen=True)
class Fit:
    layer: int
    pull: float
    descriptors: list[Descriptor]
    margin: float
    temperature: float
    novelty_theta: float
    labels: np.ndarray
    held_out: Scores
    """The decision on each sample, by descriptors that were fitted without it."""


@dataclass(frozen=True)
class _Candidate:
    merit: float
    layer: int
    rank: int
    pull: float
    threshold: float
    folds: list[Separation]


def search(
    samples: Mapping[int, Sequence[np.ndarray]],
    goal: Goal,
    fixed: Fixed,
    progress: Progress = silent,
    near_misses: int = 0,
) -> Fit:
    """Fit a router to `samples`: by layer, the φ of each class, with the backbone's first.

    The backbone's last `near_misses` rows train its class, but do not count as false accepts.
    """
    sizes = [len(phi) for phi in next(iter(samples.values()))]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    labels[sizes[0] - near_misses : sizes[0]] = NEAR_MISS
    rng = np.random.default_rng(0)
    fold_of = np.concatenate([rng.permutation(size) % _FOLDS for size in sizes])
    per_layer = []
    for layer, classes in samples.items():
        per_layer.append(_best_at(layer, np.concatenate(classes), labels, fold_of, goal, fixed))
        progress("Fitting the router", len(per_layer), len(samples))
    best = max(per_layer, key=lambda candidate: candidate.merit)
    return _calibrate(best, samples[best.layer], labels, fold_of, goal, fixed)


def _held_out_errors(
    by_fold: Sequence[Sequence[Descriptor]], phi: np.ndarray, fold_of: np.ndarray
) -> np.ndarray:
    errors = np.empty((len(phi), len(by_fold[0])))
    for fold, descriptors in enumerate(by_fold):
        errors[fold_of == fold] = np.stack([d.errors(phi[fold_of == fold]) for d in descriptors], 1)
    return errors


def _best_at(
    layer: int, phi: np.ndarray, labels: np.ndarray, fold_of: np.ndarray, goal: Goal, fixed: Fixed
) -> _Candidate:
    hidden = phi.shape[1]
    ranks = (
        [min(fixed.rank, hidden - 1)]
        if fixed.rank
        else sorted({min(r, hidden // 4) for r in _RANKS})
    )
    members = [np.maximum(labels, 0) == row for row in range(labels.max() + 1)]
    folds = [
        Separation.train([phi[member & (fold_of != fold)] for member in members], ranks)
        for fold in range(_FOLDS)
    ]
    candidates = []
    for rank in ranks:
        for pull in _PULLS:
            errors = _held_out_errors([s.descriptors(rank, pull) for s in folds], phi, fold_of)
            threshold, merit = best_threshold(goal, leads(errors, labels), labels, fixed.margin)
            candidates.append(_Candidate(merit, layer, rank, pull, threshold, folds))
    return max(candidates, key=lambda candidate: candidate.merit)


def _calibrate(
    best: _Candidate,
    classes: Sequence[np.ndarray],
    labels: np.ndarray,
    fold_of: np.ndarray,
    goal: Goal,
    fixed: Fixed,
) -> Fit:
    # The format has no negative margin; the same boundary results from a worse backbone error.
    margin, handicap = max(best.threshold, 0.0), max(-best.threshold, 0.0)
    phi = np.concatenate(classes)
    by_fold = [separation.descriptors(best.rank, best.pull, handicap) for separation in best.folds]
    errors = _held_out_errors(by_fold, phi, fold_of)
    own = [errors[labels == row, row] for row in range(len(classes))]
    temperature = best_temperature(errors, labels)

    def with_statistics(
        descriptors: Sequence[Descriptor], spread: Sequence[np.ndarray]
    ) -> list[Descriptor]:
        return [
            replace(d, err_mean=float(e.mean()), err_std=max(float(e.std()), 1e-4))
            for d, e in zip(descriptors, spread, strict=True)
        ]

    def held_out(theta: float) -> Scores:
        routable, parts = [row > 0 for row in range(len(classes))], []
        for fold, descriptors in enumerate(by_fold):
            router = Router.build(
                with_statistics(descriptors, own), routable, margin, temperature, theta
            )
            parts.append(decide_all(router, phi[fold_of == fold]))
        order = np.argsort(np.argsort(fold_of, kind="stable"))
        return jax.tree.map(lambda *x: np.concatenate(x)[order], *parts)

    unlimited = held_out(np.inf)
    target = np.asarray(unlimited.target)
    accepted = np.where(labels <= 0, target > 0, target == labels)
    theta = best_novelty_limit(
        goal, np.asarray(unlimited.novelty), accepted, labels, fixed.target_fpr
    )
    final = Separation.train(classes, [best.rank]).descriptors(best.rank, best.pull, handicap)
    return Fit(
        best.layer,
        best.pull,
        with_statistics(final, own),
        margin,
        temperature,
        theta,
        labels,
        held_out(theta),
    )
