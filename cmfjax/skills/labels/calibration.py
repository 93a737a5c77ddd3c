"""From a head's scores to probabilities that hold on prompts that it has not seen."""

import numpy as np
from scipy import optimize, special


def probabilities(scores: np.ndarray, calibration: np.ndarray, several: bool) -> np.ndarray:
    logits = _terms(scores) @ calibration
    return special.expit(logits) if several else special.softmax(logits, 1)


def calibrate(scores: np.ndarray, targets: np.ndarray, several: bool) -> tuple[float, np.ndarray]:
    """The loss at which held-out `scores` make `targets` likeliest, and the three weights."""
    # Under a softmax, only the first term changes anything.
    terms = _terms(scores)[..., : 3 if several else 1]
    # One imagined mistake keeps the weights finite when every example is right.
    wanted = (targets.astype(float) * len(targets) + 1 / targets.shape[1]) / (len(targets) + 1)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = terms @ weights
        if several:
            total, shares = np.logaddexp(0, logits).sum(), special.expit(logits)
        else:
            total, shares = special.logsumexp(logits, 1).sum(), special.softmax(logits, 1)
        slope = np.tensordot(shares - wanted, terms, 2)
        return (total - (wanted * logits).sum()) / len(targets), slope / len(targets)

    bounds = [(0.1, None), (0, None), (None, None)][: terms.shape[-1]]
    found = optimize.minimize(loss, np.full(len(bounds), 5.0), jac=True, bounds=bounds)
    return float(found.fun), np.pad(found.x, (0, 3 - len(bounds)))


def _terms(scores: np.ndarray) -> np.ndarray:
    return np.stack([scores, scores - scores.max(1, keepdims=True), np.ones_like(scores)], -1)
