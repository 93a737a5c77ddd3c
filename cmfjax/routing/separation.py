"""Training descriptors to tell the classes apart, while staying plain affine subspaces.

Moving a class's mean by δ, at right angles to its subspace, lowers every error by 2·δ·φ and adds
a constant. So a linear classifier is trained first, each class takes its principal subspace among
the directions that its classifier weights leave free, and the weights are folded into the mean.
The constant is set by a further move along the direction in which φ varies least. The file format
and the decision rule stay as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from cmfjax.routing.descriptors import Descriptor

_WEIGHT_DECAY = 5e-5
# Added to each variance before whitening, as a share of the mean variance.
_SHRINKAGE = 0.2


@dataclass(frozen=True)
class Separation:
    """A trained classifier, and each class's principal axes at right angles to it."""

    weights: np.ndarray
    biases: np.ndarray
    means: np.ndarray
    axes: list[np.ndarray]
    quietest: np.ndarray
    scales: dict[int, float]
    """By rank: the factor that gives the classifier as much say as the subspaces have."""

    @classmethod
    def train(cls, samples: Sequence[np.ndarray], ranks: Sequence[int]) -> "Separation":
        samples = [phi.astype(np.float64) for phi in samples]
        means = np.array([phi.mean(0) for phi in samples])
        pooled = sum(np.cov(phi.T, bias=True) for phi in samples) / len(samples)
        variances, directions = np.linalg.eigh(pooled)
        whitening = directions / np.sqrt(np.abs(variances) + _SHRINKAGE * variances.mean() + 1e-12)
        weights, biases = _train_classifier(samples, whitening)
        axes = [_free_axes(phi, w, max(ranks)) for phi, w in zip(samples, weights, strict=True)]
        by_classifier = max(_contrast([phi @ weights.T + biases for phi in samples]), 1e-9)
        scales = {}
        for rank in ranks:
            subspaces = [Descriptor(m, a[:rank]) for m, a in zip(means, axes, strict=True)]
            nearness = [-np.stack([s.errors(phi) for s in subspaces], 1) for phi in samples]
            scales[rank] = _contrast(nearness) / by_classifier
        quietest = np.linalg.eigh(pooled + np.cov(means.T, bias=True))[1][:, 0]
        return cls(weights, biases, means, axes, quietest, scales)

    def descriptors(self, rank: int, pull: float, handicap: float = 0.0) -> list[Descriptor]:
        """Descriptors whose errors are the subspaces' minus `pull` times the classifier's logits.

        `handicap` is added to the first class's error. Values are rounded as a file stores them.
        """
        strength = pull * self.scales[rank]
        shifts = strength * self.weights / 2
        # What the shift alone adds to each error, beyond the wanted logit.
        surplus = (shifts * (shifts + 2 * self.means)).sum(1) + strength * self.biases
        surplus[0] -= handicap
        descriptors = []
        for row, missing in enumerate(surplus.max() - surplus):
            basis = self.axes[row][:rank]
            quiet = _unit(self.quietest - basis.T @ (basis @ self.quietest))
            along = quiet @ shifts[row]
            mean = self.means[row] + shifts[row] + (np.sqrt(along**2 + missing) - along) * quiet
            descriptors.append(Descriptor(_as_stored(mean), _as_stored(basis)))
        return descriptors


def _as_stored(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).astype(np.float32)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) + 1e-12)


def _free_axes(phi: np.ndarray, weights: np.ndarray, rank: int) -> np.ndarray:
    free = phi - np.outer(phi @ _unit(weights), _unit(weights))
    return np.linalg.eigh(np.cov(free.T))[1].T[::-1][: min(rank, len(phi) - 1)].copy()


def _contrast(scores: Sequence[np.ndarray]) -> float:
    """How much a sample's scores differ from class to class, on average."""
    return float(np.mean([of_class.std(1).mean() for of_class in scores]))


def _train_classifier(
    samples: Sequence[np.ndarray], whitening: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Softmax regression on whitened φ, with the classes weighted equally."""
    sizes, classes = np.array([len(phi) for phi in samples]), len(samples)
    labels = np.repeat(np.arange(classes), sizes)
    importance, rows = 1 / (classes * sizes[labels]), np.arange(len(labels))
    centre = importance @ np.concatenate(samples)
    inputs = (np.concatenate(samples) - centre) @ whitening
    spread = np.sqrt(importance @ np.square(inputs).sum(1) + 1e-12)
    inputs /= spread

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights, biases = flat[:-classes].reshape(classes, -1), flat[-classes:]
        log_shares = special.log_softmax(inputs @ weights.T + biases, 1)
        slope = np.exp(log_shares)
        slope[rows, labels] -= 1
        slope *= importance[:, None]
        loss = -importance @ log_shares[rows, labels] + _WEIGHT_DECAY * np.square(weights).sum()
        return loss, np.append(slope.T @ inputs + 2 * _WEIGHT_DECAY * weights, slope.sum(0))

    start = np.zeros(classes * (inputs.shape[1] + 1))
    best = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    weights = best[:-classes].reshape(classes, -1) @ whitening.T / spread
    return weights, best[-classes:] - weights @ centre
