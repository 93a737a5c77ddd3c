"""Each kernel is interpreted, lowered and compiled. None of the three needs a GPU."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import kernels
from cmfjax.kernels import mosaic
from cmfjax.kernels.dispatch import stand_in
from tests.support.hopper import compile_for_h100, kernels_in, require_compiler, shaped_for_gpu
from tools.support import kernel_cases

pytestmark = pytest.mark.kernels
AWKWARD = kernel_cases.awkward_cases()


def interpreted(function, *operands):
    with stand_in("interpret"):
        return jax.device_get(jax.jit(function)(*operands))


@pytest.mark.parametrize("case", AWKWARD + kernel_cases.small_cases(), ids=str)
def test_interpreted_results_and_gradients_match_float64(case, capfd):
    assert case.error(interpreted(case.function("pallas"), *case.operands), case.expected()) <= 1
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_a_kernel_and_its_gradient_lower_for_cuda(case):
    assert len(kernels_in(case.function("pallas"), *case.operands)) == 1 + bool(case.differentiated)
    assert not kernels_in(case.function("xla"), *case.operands)


@pytest.mark.parametrize("impl", ["xla", "pallas"])
@pytest.mark.parametrize("case", kernel_cases.paged_cases(large=False), ids=str)
def test_paged_attention_matches_float64_with_a_gpus_arithmetic(case, impl):
    with shaped_for_gpu():
        assert case.error(interpreted(case.function(impl), *case.operands), case.expected()) <= 1


def test_a_row_has_the_same_bits_in_any_place_and_under_vmap():
    _, _, case = kernel_cases.vocabulary_cases(4, 4200)

    def divergence(*logits):
        return kernels.kl_divergence(*logits, impl="pallas")

    straight = interpreted(divergence, *case.operands)
    turned = interpreted(jax.vmap(divergence), *(x[::-1].reshape(2, 2, -1) for x in case.operands))
    assert turned.reshape(-1)[::-1].tobytes() == straight.tobytes()


def test_a_kernel_with_no_gradient_of_its_own_takes_the_references():
    case = replace(kernel_cases.product_cases(128, 128)[1], differentiated=(1, 2))
    assert case.error(interpreted(case.function("pallas"), *case.operands), case.expected()) <= 1


@pytest.fixture
def spills(tmp_path, monkeypatch):
    """Compiles for sm_90a, and gives the bytes that each kernel spills from its registers."""
    require_compiler()
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def compile_and_count(function, *operands):
        with stand_in("lower"):
            compile_for_h100(function, *operands)
        reports = [path.read_text() for path in tmp_path.glob("*.ptxas")]
        assert all("for 'sm_90a'" in report for report in reports)
        return [sum(map(int, re.findall(r"(\d+) bytes spill", report))) for report in reports]

    return compile_and_count


def test_kernels_compile_for_hopper_with_no_spills(spills):
    cases = [*kernel_cases.model_cases(), *AWKWARD]
    spilled = spills(
        lambda operands: [c.function("pallas")(*x) for c, x in zip(cases, operands, strict=True)],
        [case.operands for case in cases],
    )
    assert spilled == [0] * sum(1 + bool(case.differentiated) for case in cases)


def test_a_planted_spill_is_seen(spills):
    def hoard(block, _, x, output):
        values = x[block]
        output[block] = (values - jnp.exp(values - values.max()).sum()) * values

    x = np.zeros((2, 256 * mosaic.LANES), np.float32)
    [spilled] = spills(lambda x: mosaic.launch(hoard, (2, 1), [mosaic.floats(*x.shape)], x), x)
    assert spilled > 0
