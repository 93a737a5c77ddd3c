"""Canaries for any model, bounds under vmap, and the guard among other people's JAX code."""

import os
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from cmfjax.errors import InputError
from cmfjax.training import (
    Bounds,
    Guard,
    Measurement,
    ModelAnchors,
    Reason,
    held_out_loss,
    output_distance,
    restore_checkpoint,
    save_checkpoint,
)
from cmfjax.training.thresholds import Rule, tabulate
from tests.support.strictness import strict_dtypes  # noqa: F401

SGD, ONE, EYE = optax.sgd(1.0), np.float32(1), np.eye(4, dtype=np.float32)
init, update = jax.jit(Guard.init), jax.jit(Guard.update)
CLASSIFIER = Guard(
    SGD, ModelAnchors(lambda w, x: x @ w, EYE, np.arange(4)), Bounds(spike=10), check_every=1
)


def measuring(measurement):
    return Guard(SGD, check_every=1, measurements={"own": measurement})


def walk(guard, places):
    """Which of `places` a scalar parameter that starts at 1 is allowed to move to."""
    state, allowed = init(guard, ONE), []
    for place in places:
        before = state.params
        state, report = update(guard, state, (before - place) / state.scale, 0.0)
        allowed.append(not report.verdict.reason)
        assert state.params == (pytest.approx(place) if allowed[-1] else before)
    return allowed


def test_an_output_that_moves_from_one_to_a_million_is_caught():
    with pytest.raises(InputError, match=r"one output.*output_distance"):
        init(Guard(SGD, ModelAnchors(lambda w, x: x * w, EYE[:, :1], np.zeros(4, int))), ONE)
    guard = measuring(output_distance(lambda w, x: {"y": x * w}, EYE[:, :1], limit=1e-6))
    assert walk(guard, [1_000_001, 1]) == [False, True]


@pytest.mark.parametrize(
    ("against", "allowed"),
    [("start", [1, 1, 1, 0]), ("accepted", [1, 1, 1, 0]), ("best", [1, 1, 0, 0])],
)
def test_each_baseline(against, allowed):
    guard = measuring(held_out_loss(lambda w, batch: w * batch, ONE, rise=0.5, against=against))
    assert walk(guard, [0, 0.4, 0.8, 1.6]) == allowed


def test_rms_distance_has_its_closed_form():
    guard = measuring(output_distance(lambda w, x: x * w, np.float32([3, 4]), limit=9, norm="rms"))
    report = update(guard, init(guard, ONE), -ONE, 0.0)[1]
    assert report.metrics()["guard/own"] == pytest.approx(12.5**0.5)


def test_absolute_bounds_nan_and_mistakes():
    guard = measuring(Measurement(jnp.sqrt, 0.5, 2))
    assert walk(guard, [4, 4.1, 0.2, -1]) == [True, False, False, False]
    assert "'own' was NaN" in guard.explain(update(guard, init(guard, ONE), 2 * ONE, 0.0)[0])
    with pytest.raises(InputError, match="before training"):
        guard.init(-ONE)
    with pytest.raises(InputError, match="one number"):
        init(guard, EYE)
    with pytest.raises(InputError, match="rename"):
        init(Guard(SGD, measurements={"drift": Measurement(jnp.sqrt)}), ONE)


def test_refreshing_follows_targets_that_moved():
    state = update(CLASSIFIER, init(CLASSIFIER, EYE), 0 * EYE, 0.0)[0]
    swapped = replace(CLASSIFIER.anchors, inputs=EYE[::-1], labels=np.arange(4)[::-1])
    moved = replace(CLASSIFIER, anchors=swapped)
    # Against the old baseline no label counts as known, so none can be lost.
    assert not update(moved, state, 2 * EYE, 0.0)[1].verdict.reason
    assert update(moved, jax.jit(Guard.refresh)(moved, state), 2 * EYE, 0.0)[1].verdict.reason


def test_bounds_under_vmap_and_an_explanation_for_each_run():
    def run(bounds, limit):
        own = {"size": Measurement(lambda w: abs(w).sum(), upper=limit)}
        guard = replace(CLASSIFIER, bounds=bounds, measurements=own)
        return guard, guard.update(guard.init(EYE), np.diag(np.float32([3, 0, 0, 0])), 0.0)[0]

    bounds = Bounds(jnp.float32([-0.25, -0.2, -1, -1]), jnp.float32([9, 9, 1, 9]))
    guards, states = jax.jit(jax.vmap(run))(bounds, jnp.float32([9, 9, 9, 4]))
    assert states.refusals.tolist() == [0, 1, 1, 1]
    lines = guards.explain(states).splitlines()
    words = [
        "run 0: no update",
        "the bound is -0.2;",
        "the bound is 1;",
        "'size' was 5, and the bound is 4",
    ]
    assert all(part in line for part, line in zip(words, lines, strict=True))
    assert CLASSIFIER.suggest_bounds(states).retention == -0.625
    with pytest.raises(InputError, match="drift above 0"):
        Bounds(drift=np.float32([1, 0]))


def test_traced_bounds_allow_the_counts_that_float64_does():
    def table(bound):
        return tabulate([Rule(bound, 1)] * 3, 300).retention

    bounds = [-k / 100 for k in range(101)]
    traced = jax.jit(jax.vmap(table))(np.float32(bounds))
    asked = np.maximum(np.arange(301), 1)
    np.testing.assert_array_equal(traced[..., 0], [-(k * asked // 100) for k in range(101)])


def test_a_gradient_of_the_wrong_shape_is_an_error():
    guard = Guard(optax.sgd(0.1, momentum=0.9))
    words = r"params\[.w.\] has shape .*must be \[4, 4\]"
    for grads in (EYE[0], EYE[:1], np.stack([EYE, EYE])):
        with jax.numpy_rank_promotion("allow"), pytest.raises(InputError, match=words):
            update(guard, init(guard, {"w": EYE}), {"w": grads}, 0.0)


def test_unmeasured_reads_as_nan_but_no_leaf_holds_it():
    guard = replace(CLASSIFIER, check_every=2)
    with jax.debug_nans(), jax.debug_infs():
        state, report = update(guard, init(guard, EYE), -EYE, 0.0)
        unmeasured = report
        state, report = update(guard, state, -EYE, 0.0)
    assert np.isnan([unmeasured.metrics()[f"guard/{name}"] for name in ("spike", "drift")]).all()
    assert (report.spike, state.worst[3]) == (1, 1)


def test_a_numpy_state_and_flax_bytes():
    state = update(CLASSIFIER, init(CLASSIFIER, EYE), 2 * EYE, 0.0)[0]
    restored = serialization.from_bytes(init(CLASSIFIER, EYE), serialization.to_bytes(state))
    assert isinstance(restored.refusals_by_reason, np.ndarray)
    np.testing.assert_array_equal(restored.worst, state.worst)
    after = jax.jit(lambda: CLASSIFIER.update(restored, -EYE, 0.0)[0])()
    assert after.refusals_by_reason[Reason.OUTSIDE_BOUNDS] == 1
    np.testing.assert_array_equal(after.params, 1.5 * EYE)


def test_restoring_into_shapes_alone(tmp_path):
    state = {"guard": init(CLASSIFIER, EYE), "key": jax.random.key(3, impl="rbg")}
    save_checkpoint(tmp_path / "c", state)
    restored = restore_checkpoint(tmp_path / "c", jax.eval_shape(lambda: state))
    assert restored["key"] == state["key"]
    np.testing.assert_array_equal(restored["guard"].params, EYE)


def test_an_explicit_mesh(tmp_path, request):
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.support.explicit_mesh", tmp_path]
    subprocess.run(command, env=os.environ | flags, cwd=request.config.rootpath, check=True)
