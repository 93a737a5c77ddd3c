"""The two halves of a label head: linear discriminant analysis, and logistic regression."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, sparse, special

_MAX_RANK = 1024
_PENALTY, _ITERATIONS = 0.03, 60


@dataclass(frozen=True)
class Spread:
    """How hidden states vary within a label."""

    centre: np.ndarray
    scales: np.ndarray
    basis: np.ndarray
    variances: np.ndarray
    rest: float
    """The mean variance along the directions that `basis` leaves out."""
    means: np.ndarray

    @classmethod
    def of(cls, states: np.ndarray, labels: np.ndarray, count: int) -> "Spread":
        centre, scales = states.mean(0), 1 / (states.std(0) + 1e-6)
        x, members = (states - centre) * scales, np.eye(count, dtype=np.float32)[labels]
        means = members.T @ x / np.maximum(members.sum(0), 1)[:, None]
        within = (x - means[labels]) / np.float32(np.sqrt(len(x)))
        # The smaller of the two Gram matrices has the same eigenvalues.
        tall = len(within) >= within.shape[1]
        values, vectors = linalg.eigh(
            within.T @ within if tall else within @ within.T, driver="evd"
        )
        rank = int(np.clip((values > 1e-5 * values.max()).sum(), 1, _MAX_RANK))
        variances, vectors = values[-rank:].clip(min=1e-12), vectors[:, -rank:]
        basis = vectors.T if tall else vectors.T @ within / np.sqrt(variances)[:, None]
        rest = max(values.sum() - variances.sum(), 0) / max(x.shape[1] - rank, 1)
        return cls(centre, scales, basis, variances, float(rest), means)

    def whitening(self, shrinkage: float) -> dict[str, np.ndarray]:
        """The head's tensors for a covariance that is shrunk that far towards the identity."""
        floor = (1 - shrinkage) * self.rest + shrinkage
        gains = np.sqrt(floor / ((1 - shrinkage) * self.variances + shrinkage)) - 1
        means = self.means + (self.means @ self.basis.T * gains) @ self.basis
        return {
            "centre": self.centre,
            "scales": self.scales,
            "basis": self.basis,
            "gains": gains,
            "means": means,
        }


def directions(parts: dict[str, np.ndarray], states: np.ndarray) -> np.ndarray:
    """Whitened states of length 1."""
    white = _whitened(parts, states)
    return white / (np.linalg.norm(white, axis=1, keepdims=True) + 1e-6)


def _whitened(parts: dict[str, np.ndarray], states: np.ndarray) -> np.ndarray:
    x, basis = (states - parts["centre"]) * parts["scales"], parts["basis"]
    return x + (x @ basis.T * parts["gains"]) @ basis


def by_state(parts: dict[str, np.ndarray], states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scores and cosines, each `[N, K]`."""
    white, means = _whitened(parts, states), parts["means"]
    products, lengths = white @ means.T, np.linalg.norm(means, axis=1) + 1e-6
    cosines = products / lengths / (np.linalg.norm(white, axis=1, keepdims=True) + 1e-6)
    return products - lengths**2 / 2, cosines


def weigh(spelling: sparse.csr_array, rarity: np.ndarray) -> sparse.csr_array:
    weighted = spelling @ sparse.diags_array(rarity)
    return sparse.diags_array(1 / np.sqrt(weighted.power(2).sum(1) + 1e-12)) @ weighted


def fit_lexicon(
    spelling: sparse.csr_array, labels: np.ndarray, count: int
) -> dict[str, np.ndarray]:
    seen = spelling.sum(0)
    rarity = (np.log((1 + len(labels)) / (1 + seen)) + 1).astype(np.float32)
    used, targets = np.flatnonzero(seen), np.eye(count, dtype=np.float32)[labels]
    x = weigh(spelling, rarity)[:, used].astype(np.float32)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, count).astype(np.float32)
        logs = special.log_softmax(x @ weights, 1)
        gradient = x.T @ (np.exp(logs) - targets) + _PENALTY * weights
        return _PENALTY * (flat @ flat) / 2 - (logs * targets).sum(
            dtype=float
        ), gradient.ravel().astype(float)

    options = {"maxiter": _ITERATIONS, "maxcor": 4}
    found = optimize.minimize(
        loss, np.zeros(len(used) * count), jac=True, method="L-BFGS-B", options=options
    )
    lexicon = np.zeros((spelling.shape[1], count), np.float32)
    lexicon[used] = found.x.reshape(-1, count)
    return {"rarity": rarity, "lexicon": lexicon}
