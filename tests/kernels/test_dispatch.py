import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from cmfjax import kernels
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.kernels import dispatch
from tools.support import kernel_cases

LOGITS = np.zeros((1, 128), np.float32)
without_gpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about having no GPU")


@without_gpu
def test_asking_for_kernels_without_a_gpu_is_refused_even_after_compiling():
    step = jax.jit(lambda x: kernels.kl_divergence(x, x))
    assert step(LOGITS) == 0
    with kernels.use("pallas"):
        with pytest.raises(UnsupportedError, match=r"compute capability 9\.0"):
            step(LOGITS)
        assert kernels.kl_divergence(LOGITS, LOGITS, impl="xla") == 0


def test_an_unknown_choice_is_refused():
    with pytest.raises(InputError, match="not 'triton'"):
        kernels.kl_divergence(LOGITS, LOGITS, impl="triton")
    program = "from cmfjax.kernels.dispatch import picks_kernel; picks_kernel('expected_q')"
    environment = os.environ | {"CMFJAX_KERNELS": "fast"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"CMFJAX_KERNELS must be auto, xla or pallas, not 'fast'" in done.stderr


def test_auto_picks_only_what_was_recorded_on_this_generation(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "RECORDED", tmp_path / "recorded.json")
    dispatch.RECORDED.write_text('{"version": 1, "runs": {"98.0": {"kernels": ["expected_q"]}}}')
    monkeypatch.setattr(dispatch, "capability", lambda: "98.0")
    assert dispatch.picks_kernel("expected_q")
    assert not dispatch.picks_kernel("expected_q", "xla")
    assert not dispatch.picks_kernel("cross_entropy")
    monkeypatch.setattr(dispatch, "capability", lambda: "99.0")
    assert not dispatch.picks_kernel("expected_q")


@pytest.mark.parametrize(
    "case", [kernel_cases.dueling_case(2, 19, 3), *kernel_cases.product_cases(8, 32)], ids=str
)
def test_operands_that_a_kernel_does_not_fit_go_to_the_reference(case):
    with dispatch.stand_in("lower"):
        programs = [jax.jit(case.function(i)).lower(*case.operands) for i in ("pallas", "xla")]
    assert programs[0].as_text() == programs[1].as_text()
