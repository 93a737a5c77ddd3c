import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from cmfjax import kernels
from tools.support import kernel_cases


@pytest.mark.parametrize("case", kernel_cases.awkward_cases(), ids=str)
def test_results_and_gradients_match_float64(case):
    results, expected = jax.jit(case.function("xla"))(*case.operands), case.expected()
    assert case.error(results, expected) <= 1
    assert case.error([*results[:-1], np.asarray(results[-1]) * 1.001], expected) > 1
    assert case.error([np.nan_to_num(np.where(x == -1, 0, x)) for x in results], expected) > 1


@pytest.mark.kernels
def test_the_losses_have_second_derivatives_in_both_modes():
    def loss(logits):
        labelled = kernels.cross_entropy(logits, jnp.array([4, 0]))
        return labelled + kernels.kl_divergence(jnp.arange(10.0).reshape(2, 5) % 3, logits)

    with jax.enable_x64():
        check_grads(jax.jit(loss), [np.random.default_rng(0).normal(size=(2, 5))], order=2)


def test_a_label_outside_the_vocabulary_gives_nan():
    losses = kernels.cross_entropy(jnp.zeros((3, 4), jnp.bfloat16), jnp.array([-1, 3, 4]))
    np.testing.assert_allclose(losses, [np.nan, np.log(4), np.nan], rtol=1e-6)
