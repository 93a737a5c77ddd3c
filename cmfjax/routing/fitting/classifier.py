"""A quadratic classifier on φ: for each class, a support vector machine against all the others.

The kernel is 1 + x·y + g·(x·y)² on whitened φ, so a class's score is a plain quadratic form.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from cmfjax._numeric.integers import ceil_div

_RIDGE = 0.5
# These bound the cost for wide models and for classes that overlap.
_MAX_DIMENSIONS, _MAX_SUPPORT = 1024, 4000
_FIRST_SUPPORT, _MAX_ROUNDS, _SETTLED_SHARE = 400, 12, 0.03


@dataclass(frozen=True)
class Shape:
    """What kind of boundary to favour."""

    gain: float
    """g in the kernel."""
    shrinkage: float
    """Added to each variance before whitening, as a share of the mean variance."""


CURVED = Shape(8.0, 1.0)
"""For topics, which are clusters of many kinds of request."""
NEARLY_FLAT = Shape(0.05, 0.05)
"""For classes that differ by one small, steady mark."""


@dataclass(frozen=True)
class Whitening:
    centre: np.ndarray
    matrix: np.ndarray
    """`[H, D]`. The first column is the direction in which φ varies least."""

    @classmethod
    def of(cls, phi: np.ndarray, labels: np.ndarray, shrinkage: float) -> "Whitening":
        """Evens out the spread within classes, and gives the average sample unit length."""
        centre, classes = phi.mean(0), range(labels.max() + 1)
        within = [phi[labels == row] - phi[labels == row].mean(0) for row in classes]
        pooled = sum(part.T @ part / len(part) for part in within) / len(within)
        variances, directions = linalg.eigh(pooled, driver="evd")
        spreads = np.sqrt(np.abs(variances) + shrinkage * variances.mean() + 1e-12)
        matrix = (directions / spreads[None])[:, -_MAX_DIMENSIONS:]
        length = np.sqrt(np.square((phi - centre) @ matrix).sum(1).mean())
        return cls(centre, matrix / max(length, 1e-6))

    def __call__(self, phi: np.ndarray) -> np.ndarray:
        return (phi - self.centre) @ self.matrix


@dataclass(frozen=True)
class Machine:
    """One class's score: about 1 or more for its own samples, and -1 or less for the others."""

    support: np.ndarray
    """The samples that shape it."""
    coefficients: np.ndarray
    gain: float

    def form(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Q, w and b of the score xᵀQx + w·x + b, given the `inputs` that it was trained on."""
        vectors = inputs[self.support]
        weighted = vectors.T * self.coefficients
        bias = float(self.coefficients.sum())
        return self.gain * (weighted @ vectors), weighted.sum(1), bias

    def scores(self, inputs: np.ndarray) -> np.ndarray:
        """Of `inputs`, which begin with those that it was trained on."""
        if len(self.support) < 1.5 * inputs.shape[1]:  # then the kernel is the cheaper way
            return _kernel(inputs @ inputs[self.support].T, self.gain) @ self.coefficients
        quadratic, linear, bias = self.form(inputs)
        return ((inputs @ quadratic) * inputs).sum(1) + inputs @ linear + bias


def train_machines(
    inputs: np.ndarray, labels: np.ndarray, gain: float, starts: Sequence[np.ndarray] | None = None
) -> list[Machine]:
    """One machine for each label. `starts` are guesses at their supports, which save time."""
    classes, ridges = labels.max() + 1, _ridges(labels)

    def train(row: int) -> Machine:
        signs = np.where(labels == row, 1, -1).astype(np.float32)
        return _train(inputs, signs, ridges, gain, starts[row] if starts else _spread_sample(signs))

    if classes > 2:
        return [train(row) for row in range(classes)]
    skill = train(1)
    return [Machine(skill.support, -skill.coefficients, gain), skill]


def left_out_scores(machine: Machine, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each sample's score had it been left out of training, if the support stayed otherwise."""
    ridges = _ridges(labels)[machine.support]
    factor = _factor(inputs[machine.support], ridges, machine.gain)
    inverse, _ = linalg.lapack.strtri(factor, lower=True)
    scores = machine.scores(inputs)
    scores[machine.support] += machine.coefficients * (ridges - 1 / np.square(inverse).sum(0))
    return scores


def _ridges(labels: np.ndarray) -> np.ndarray:
    """Samples of a small class count for more."""
    sizes = np.bincount(labels)
    return (_RIDGE * np.sqrt(sizes / sizes.max()))[labels].astype(np.float32)


def _spread_sample(signs: np.ndarray) -> np.ndarray:
    sides = (np.flatnonzero(signs == sign) for sign in (1, -1))
    return np.concatenate([side[:: ceil_div(2 * len(side), _FIRST_SUPPORT)] for side in sides])


def _kernel(products: np.ndarray, gain: float) -> np.ndarray:
    kernel = gain * products
    kernel += 1
    kernel *= products
    kernel += 1
    return kernel


def _factor(vectors: np.ndarray, ridges: np.ndarray, gain: float) -> np.ndarray:
    kernel = _kernel(vectors @ vectors.T, gain)
    # The second term keeps the matrix positive in float32 when far outliers repeat.
    kernel[np.diag_indices_from(kernel)] += ridges + 1e-4 * kernel.diagonal()
    return linalg.cholesky(kernel.T, lower=True, overwrite_a=True, check_finite=False)


def _train(
    inputs: np.ndarray, signs: np.ndarray, ridges: np.ndarray, gain: float, support: np.ndarray
) -> Machine:
    """Newton's method on the squared hinge loss: ridge regression on the samples in the margin."""
    for _ in range(_MAX_ROUNDS):
        factor = _factor(inputs[support], ridges[support], gain)
        solved = linalg.cho_solve((factor, True), signs[support], check_finite=False)
        machine = Machine(support, solved, gain)
        shortfall = 1 - signs * machine.scores(inputs)
        kept = support[solved * signs[support] > 0]
        shortfall[support] = 0
        room = min(max(len(support), _FIRST_SUPPORT), _MAX_SUPPORT - len(kept))
        added = np.argsort(-shortfall)[: min(room, int((shortfall > 0).sum()))]
        if len(added) + len(support) - len(kept) <= _SETTLED_SHARE * len(support):
            break
        support = np.concatenate([kept, added])
    return machine
