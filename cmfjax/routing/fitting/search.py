"""Finding the router's layer, rank, margin and novelty limit by cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from cmfjax._io.progress import Progress, silent
from cmfjax.routing.decision import Router, Scores, decide_all
from cmfjax.routing.descriptors import Descriptor
from cmfjax.routing.fitting.classifier import (
    CURVED,
    NEARLY_FLAT,
    Machine,
    Shape,
    Whitening,
    left_out_scores,
    train_machines,
)
from cmfjax.routing.fitting.separation import Separation
from cmfjax.routing.fitting.thresholds import (
    BESIDES,
    NEAR_MISS,
    VARIED,
    Goal,
    best_handicaps,
    best_novelty_limit,
    best_temperature,
    best_threshold,
    leads,
)

_FOLDS, _RANKS = 5, (8, 16, 32, 64, 128)
# A rank costs file size and routing time, so the smallest that is this close to the best wins.
_RANK_TOLERANCE = 0.002
# The curved boundary carries over better to unfamiliar prompts, so the flat one must clearly win.
_FLAT_MUST_GAIN = 0.05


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
    descriptors: list[Descriptor]
    margin: float
    temperature: float
    novelty_theta: float
    labels: np.ndarray
    held_out: Scores
    """The decision on each sample, by descriptors that were fitted without it."""


@dataclass(frozen=True)
class Extras:
    """Samples that shape the boundary, but are no trials: no bound and no figure counts them."""

    phi: Mapping[int, np.ndarray]
    """By layer."""
    rows: np.ndarray
    """The class of each."""
    sources: np.ndarray
    """The sample that each is a variant of, and is held out with; -1 for none."""


@dataclass(frozen=True)
class _Candidate:
    merit: float
    layer: int
    whitening: Whitening
    machines: list[Machine]


def search(
    samples: Mapping[int, Sequence[np.ndarray]],
    goal: Goal,
    fixed: Fixed,
    progress: Progress = silent,
    near_misses: int = 0,
    extras: Extras | None = None,
) -> Fit:
    """Fit a router to `samples`: by layer, the φ of each class, with the backbone's first.

    The backbone's last `near_misses` rows train its class, but do not count as false accepts.
    """
    sizes = [len(phi) for phi in next(iter(samples.values()))]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    labels[sizes[0] - near_misses : sizes[0]] = NEAR_MISS
    rng = np.random.default_rng(0)
    fold_of = np.concatenate([rng.permutation(size) % _FOLDS for size in sizes])
    rows, trials = np.maximum(labels, 0), len(labels)
    if extras:
        own = np.arange(len(extras.rows)) % _FOLDS
        rows = np.append(rows, extras.rows)
        labels = np.append(labels, np.where(extras.rows > 0, VARIED, BESIDES))
        fold_of = np.append(fold_of, np.where(extras.sources < 0, own, fold_of[extras.sources]))

    def at(layer: int) -> np.ndarray:
        more = [extras.phi[layer]] if extras else []
        return np.concatenate([*samples[layer], *more], dtype=np.float32)

    steps, candidates = len(samples) + _FOLDS, []
    for layer in samples:
        candidates.append(_train_at(layer, at(layer), rows, labels, goal, CURVED))
        progress("Fitting the router", len(candidates), steps)
    best = max(candidates, key=lambda candidate: candidate.merit)

    phi = at(best.layer)
    if best.merit < 1 - _FLAT_MUST_GAIN:
        flat = _train_at(best.layer, phi, rows, labels, goal, NEARLY_FLAT)
        best = flat if flat.merit > best.merit + _FLAT_MUST_GAIN else best
    ranks = sorted({min(r, phi.shape[1] - 1) for r in ([fixed.rank] if fixed.rank else _RANKS)})
    inputs, folds = best.whitening(phi), []
    for fold in range(_FOLDS):
        kept = np.flatnonzero(fold_of != fold)
        starts = [np.flatnonzero(np.isin(kept, machine.support)) for machine in best.machines]
        machines = train_machines(inputs[kept], rows[kept], best.machines[0].gain, starts)
        folds.append(Separation.of(machines, inputs[kept], best.whitening, ranks[-1]))
        progress("Fitting the router", len(samples) + len(folds), steps)
    rank = _best_rank(ranks, folds, phi, labels, fold_of, goal)
    folds = [separation.at_rank(rank) for separation in folds]
    final = Separation.of(best.machines, inputs, best.whitening, rank)
    fit = _calibrate(best.layer, final, folds, phi, labels, fold_of, goal, fixed)
    held_out = jax.tree.map(lambda values: values[:trials], fit.held_out)
    return replace(fit, labels=labels[:trials], held_out=held_out)


def _train_at(
    layer: int, phi: np.ndarray, rows: np.ndarray, labels: np.ndarray, goal: Goal, shape: Shape
) -> _Candidate:
    whitening = Whitening.of(phi, rows, shape.shrinkage)
    inputs = whitening(phi)
    machines = train_machines(inputs, rows, shape.gain)
    scores = np.stack([left_out_scores(machine, inputs, rows) for machine in machines], 1)
    _, merit = best_threshold(goal.given(-scores), leads(-scores, labels), labels)
    return _Candidate(merit, layer, whitening, machines)


def _best_rank(
    ranks: Sequence[int],
    folds: Sequence[Separation],
    phi: np.ndarray,
    labels: np.ndarray,
    fold_of: np.ndarray,
    goal: Goal,
) -> int:
    merits, scores = {}, np.empty((len(phi), labels.max() + 1))
    for rank in ranks:
        for fold, separation in enumerate(folds):
            scores[fold_of == fold] = separation.at_rank(rank).scores(phi[fold_of == fold])
        _, merits[rank] = best_threshold(goal.given(-scores), leads(-scores, labels), labels)
    return min(rank for rank in ranks if merits[rank] >= max(merits.values()) - _RANK_TOLERANCE)


def _held_out_errors(
    by_fold: Sequence[Sequence[Descriptor]], phi: np.ndarray, fold_of: np.ndarray
) -> np.ndarray:
    errors = np.empty((len(phi), len(by_fold[0])))
    for fold, descriptors in enumerate(by_fold):
        errors[fold_of == fold] = np.stack([d.errors(phi[fold_of == fold]) for d in descriptors], 1)
    return errors


def _calibrate(
    layer: int,
    final: Separation,
    folds: Sequence[Separation],
    phi: np.ndarray,
    labels: np.ndarray,
    fold_of: np.ndarray,
    goal: Goal,
    fixed: Fixed,
) -> Fit:
    scale = min(separation.largest_scale for separation in (final, *folds))
    errors = _held_out_errors([separation.descriptors(scale) for separation in folds], phi, fold_of)
    chosen, goal = fixed.margin is not None, goal.given(errors)
    handicaps = np.zeros(errors.shape[1]) if chosen else best_handicaps(goal, errors, labels)
    threshold, _ = best_threshold(goal, leads(errors + handicaps, labels), labels, fixed.margin)
    # The format has no negative margin; the same boundary results from a worse backbone error.
    margin, handicaps[0] = max(threshold, 0.0), max(-threshold, 0.0)
    by_fold = [separation.descriptors(scale, handicaps) for separation in folds]
    errors, classes = _held_out_errors(by_fold, phi, fold_of), range(labels.max() + 1)
    temperature, routable = best_temperature(errors, labels), [row > 0 for row in classes]
    # Each fit adds a constant of its own to all errors. Leads ignore it, and novelty does not.
    last = final.descriptors(scale, handicaps)
    levels = np.array([np.mean([d.errors(phi) for d in fitted]) for fitted in (last, *by_fold)])
    shifts = levels[1:] - levels[0]
    own = [(errors[:, row] - shifts[fold_of])[labels == row] for row in classes]

    def with_statistics(descriptors: Sequence[Descriptor], shift: float) -> list[Descriptor]:
        return [
            replace(d, err_mean=float(e.mean() + shift), err_std=max(float(e.std()), 1e-4))
            for d, e in zip(descriptors, own, strict=True)
        ]

    def held_out(theta: float) -> Scores:
        parts = []
        for fold, descriptors in enumerate(by_fold):
            router = Router.build(
                with_statistics(descriptors, shifts[fold]), routable, margin, temperature, theta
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
    descriptors = with_statistics(last, 0)
    return Fit(layer, descriptors, margin, temperature, theta, labels, held_out(theta))
