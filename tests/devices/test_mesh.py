import jax
import numpy as np
import pytest
from scipy.special import softmax

from cmfjax import devices
from cmfjax.errors import InputError
from cmfjax.training import Reason
from tests.support import mesh_worker
from tests.support.workers import loopback_port, run_workers


def after_two_sound_steps():
    """SGD with momentum 0.5 on the cross-entropy, where the parameters are the logits."""
    params, momentum = np.eye(8), 0
    for scale in (1, 1 / 2):  # the failed check halves the rate, and the skipped NaN does not
        momentum = 0.5 * momentum + softmax(params, 1) - np.eye(8)
        params = params - scale * momentum
    return params


def check_loop(found, local_devices):
    verdicts = [Reason.NONE, Reason.NON_FINITE_MEASUREMENT, Reason.OUTSIDE_BOUNDS, Reason.NONE]
    assert found["reasons"] == [[reason] * local_devices for reason in verdicts]
    first, after_nan, after_forgetting, last = found["kept"]
    assert first == after_nan == after_forgetting != last
    np.testing.assert_allclose(found["params"], after_two_sound_steps(), atol=1e-5)


def test_a_fault_in_one_devices_rows_is_refused_on_all_four():
    [found] = run_workers(mesh_worker, [4, "sharded"])
    check_loop(found["loop"], 4)


@pytest.mark.parametrize("count", [0, 1000])
def test_asking_for_devices_that_are_not_there_is_refused(count):
    with pytest.raises(InputError, match=f"asked for {count} devices"), devices.use(count):
        pass


def test_a_mesh_of_one_device_changes_no_program():
    def program():
        return jax.jit(lambda x: devices.current().map_rows(lambda _, rows: -rows, None, x)).lower(
            np.ones(3)
        )

    with devices.use(1, shard_weights=True):
        on_mesh = program().as_text()
    assert on_mesh == program().as_text()


@pytest.fixture(scope="module")
def on_one_device(taught):
    return run_workers(mesh_worker, [1, "whole", taught.path])[0]


def check_product(found, alone):
    for key in ("skills", "phi", "replies"):
        assert found[key] == alone[key]
    assert found["skills"] == [None] * 100 + ["parcels"] * 10
    for key in ("logits", "loss"):
        np.testing.assert_allclose(found[key], alone[key], atol=1e-4)
    assert found["alone_as_together"]
    assert found["share_of_rows"] == 1 / 4
    assert found["path"]["fingerprint"] != alone["path"]["fingerprint"]

    assert found["g2"]["g2_pass"]
    assert not found["planted"]["g2_pass"]
    assert found["planted"]["first_divergence"]["stage"] == "final_norm"

    assert set(alone["training"]["reason"]) == {Reason.NONE, Reason.OUTSIDE_BOUNDS}
    for curve, values in alone["training"].items():
        np.testing.assert_allclose(found["training"][curve], values, rtol=2e-3, atol=1e-4)


@pytest.mark.devices
def test_four_devices_train_route_and_gate_as_one_does(taught, on_one_device):
    [found] = run_workers(mesh_worker, [4, "whole", taught.path])
    check_product(found, on_one_device)
    assert found["share"] == 1


@pytest.mark.devices
def test_two_processes_with_sharded_weights_agree_on_everything(taught, on_one_device):
    port = loopback_port()
    first, second = run_workers(
        mesh_worker, *([2, "sharded", taught.path, port, rank] for rank in (0, 1))
    )
    assert first == second
    check_product(first, on_one_device)
    check_loop(first["loop"], 2)
    assert first["share"] == 1 / 4
