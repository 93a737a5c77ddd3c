import numpy as np
import pytest

from cmfjax.skills.tuning.optimizers import orthogonalised


@pytest.mark.parametrize("shape", [(3, 8, 200), (3, 200, 8)])
def test_a_step_keeps_its_singular_vectors_and_evens_out_their_values(shape):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    uneven = (left * np.geomspace(1, 0.02, 8)) @ right * np.array([1e-3, 1, 50])[:, None, None]
    found = np.asarray(orthogonalised(np.float32(uneven)), np.float64)
    in_basis = left.swapaxes(1, 2) @ found @ right.swapaxes(1, 2) / (0.3 * np.sqrt(200))
    values = np.diagonal(in_basis, axis1=1, axis2=2)
    assert values.min() > 0.6 and values.max() < 1.25
    np.testing.assert_allclose(in_basis, values[:, None] * np.eye(8), atol=1e-3)


def test_no_gradient_gives_no_step():
    assert not np.asarray(orthogonalised(np.zeros((2, 4, 9), np.float32))).any()
