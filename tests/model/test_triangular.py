"""The delta rule's solver, against LAPACK in float64."""

import jax
import numpy as np
import pytest

from cmfjax.model.nn.triangular import solve_unit_lower


def system(size, keys):
    """Overlaps of unit keys, as the delta rule makes them, with the upper triangle left in."""
    random = np.random.default_rng(size)
    distinct = random.normal(size=(2, 3, keys, 8))
    distinct /= np.linalg.norm(distinct, axis=-1, keepdims=True)
    drawn = distinct[:, :, random.integers(keys, size=size)]
    matrix = drawn @ drawn.mT
    return matrix, np.eye(size) + np.tril(matrix, -1), random.normal(size=(2, 3, size, 5))


@pytest.mark.parametrize("keys", [1, 3, 1000])
@pytest.mark.parametrize("size", [1, 31, 32, 33, 500])
def test_it_solves_however_often_a_key_repeats(size, keys):
    matrix, lower, right = system(size, keys)
    expected = np.linalg.solve(lower, right)
    np.testing.assert_allclose(solve_unit_lower(matrix, right), expected, atol=1e-4)


def test_its_gradient_is_the_closed_form():
    matrix, lower, right = system(70, 1000)
    weights = np.random.default_rng(0).normal(size=right.shape)
    found = jax.grad(lambda *given: (solve_unit_lower(*given) * weights).sum(), (0, 1))(
        matrix, right
    )
    back = np.linalg.solve(lower.mT, weights)
    np.testing.assert_allclose(found[1], back, atol=1e-4)
    np.testing.assert_allclose(
        found[0], np.tril(-back @ np.linalg.solve(lower, right).mT, -1), atol=1e-3
    )
