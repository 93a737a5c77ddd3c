import json
from dataclasses import replace
from itertools import count

import jax
import numpy as np
import pytest

from cmfjax import kernels
from cmfjax.kernels import dispatch
from tools.support import kernel_cases

pytestmark = pytest.mark.kernels


@pytest.fixture
def tool():
    from tools.benchmarks import kernels  # it loads PyTorch, which collecting tests should not

    return kernels


def test_a_rehearsal_checks_and_times_every_kernel(tool, capsys):
    assert tool.main(["--rehearse"]) == 0
    passed = [line for line in capsys.readouterr().out.splitlines() if "| pass |" in line]
    wanted = set(kernels.__all__) - {"Comparison", "Impl", "use"}
    wanted |= {
        "bf16_attention",
        "int4_product",
        "int8_product",
        "paged_attention",
    }  # the forward's own
    wanted |= {"advantage_moments", "quantiles", "thompson_scores"}  # and the dueling heads'
    assert {line.split()[1] for line in passed if line.endswith("% |")} == wanted


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about having no GPU")
def test_with_no_gpu_nothing_is_recorded(tool, capsys):
    with pytest.raises(SystemExit, match="2"):
        tool.main(["--record"])
    assert "need an NVIDIA GPU" in capsys.readouterr().err


def unsteady(errors, calls=count()):  # noqa: B008
    def nudged(x):
        return np.nextafter(x, np.float32(np.inf)) if next(calls) % 2 else x

    return jax.pure_callback(nudged, jax.ShapeDtypeStruct(errors.shape, errors.dtype), errors)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda errors: errors * 1.001, "differs from float64"),
        (unsteady, "differs from run to run"),
        (lambda errors: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_planted_fault_fails_the_command(tool, spoil, fault, monkeypatch, capsys):
    sound, case = kernels.reconstruction_errors, kernel_cases.router_case(1, 1, 1, 128)
    monkeypatch.setattr(kernels, case.kernel, lambda *x, impl: spoil(sound(*x, impl=impl)))
    monkeypatch.setattr(kernel_cases, "tiny_cases", lambda: [case])
    assert tool.main(["--rehearse"]) == 1
    assert fault in capsys.readouterr().out


def test_only_kernels_that_always_passed_and_won_are_recorded(tool, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "RECORDED", tmp_path / "recorded.json")
    dispatch.RECORDED.write_text('{"version": 1, "runs": {"90.0": {"kernels": []}}}')
    cases = kernel_cases.tiny_cases()
    won = [tool.Result(case, seconds={"kernel": 1, "XLA": 2}) for case in cases[:3]]
    lost = replace(won[0], seconds={"kernel": 3, "XLA": 2})
    late = tool.measure(cases[1], True, tool.Effort(), deadline=0)
    tool.record([*won, lost, late, tool.Result(cases[3])], "97.0")

    monkeypatch.setattr(dispatch, "capability", lambda: "97.0")
    assert [case for case in cases if dispatch.picks_kernel(case.kernel)] == [cases[2]]
    assert json.loads(dispatch.RECORDED.read_text())["runs"].keys() == {"90.0", "97.0"}


def test_pytorch_is_timed_on_the_same_work():
    pytest.importorskip("torch")
    from tools.support import kernel_peers

    for case in kernel_cases.tiny_cases():
        results = kernel_peers.evaluate(case, kernel_peers.tensors(case))
        assert case.error([x.float().numpy() for x in results], case.expected()) <= 1, str(case)
