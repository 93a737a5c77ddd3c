"""The dueling functions reach their kernels, and give the references' results through them."""

import jax
import numpy as np
import pytest

from cmfjax import dueling, kernels
from cmfjax.kernels.dispatch import stand_in
from tests.support.hopper import kernels_in
from tools.support import kernel_cases

pytestmark = pytest.mark.kernels


def step(value, advantage, atoms):
    return (
        dueling.quantile_blend(value, (advantage,), atoms, 0.3),
        dueling.thompson(jax.random.key(0), value, (advantage,), atoms),
        dueling.Diagnostics.init(1).update(value, (advantage,)),
        dueling.project(3 * value, jax.nn.softmax(value), atoms),
    )


def test_selection_diagnostics_and_projection_run_in_kernels():
    operands = kernel_cases.dueling_case(5, 2, 4).operands
    with kernels.use("pallas"):
        assert len(kernels_in(step, *operands)) == 4
        with stand_in("interpret"):
            found = jax.device_get(jax.jit(step)(*operands))
    wanted = jax.jit(step)(*operands)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, wanted)
