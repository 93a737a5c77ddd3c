"""The same mathematics in float64 NumPy, written plainly, and random inputs."""

import numpy as np
from scipy.special import softmax

from cmfjax.dueling import Streams

BATCH, BRANCHES, COUNT = 6, (2, 3), 5
ATOMS = np.array([-2, -1.5, 0, 1, 4], np.float32)


def probabilities(value, advantage):
    value, advantage = np.asarray(value, float), np.asarray(advantage, float)
    rows = [v + a - sum(a) / len(a) for v, a in zip(value, advantage, strict=True)]
    return softmax(np.array(rows), axis=-1)


def expected_q(value, advantage, atoms):
    atoms = np.broadcast_to(np.asarray(atoms, float), np.shape(value))
    return np.einsum("baz,bz->ba", probabilities(value, advantage), atoms)


def quantile(value, advantage, atoms, level):
    cdf = probabilities(value, advantage).cumsum(-1)
    return np.array([[atoms[np.searchsorted(row, level)] for row in sample] for sample in cdf])


def project(targets, probs, atoms):
    """An atom's share of a target is the hat function that peaks on that atom."""
    return np.array([np.interp(targets, atoms, hat) @ probs for hat in np.eye(len(atoms))])


def streams(seed, batch=BATCH, branches=BRANCHES, count=COUNT):
    rng = np.random.default_rng(seed)
    advantages = tuple(2 * rng.standard_normal((batch, n, count), np.float32) for n in branches)
    return Streams(rng.standard_normal((batch, count), np.float32), advantages)


def close(found, wanted, tolerance=1e-5):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance, equal_nan=False)
