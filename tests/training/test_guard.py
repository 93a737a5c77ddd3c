import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

from cmfjax.errors import FormatError
from cmfjax.training import (
    Anchors,
    Bounds,
    Canary,
    Guard,
    Reason,
    restore_checkpoint,
    save_checkpoint,
)
from cmfjax.training.selection import shuffled_rows

# The parameters are the logits themselves: position i predicts token i, by a lead of 1.
START = jnp.eye(10)
ANCHORS = Anchors(Partial(lambda params: params), Partial(lambda logits: logits), jnp.arange(10))
update = jax.jit(Guard.update)


def forgetting(*positions):
    """A gradient under which SGD at rate 1 loses these positions."""
    return jnp.diag(jnp.zeros(10).at[jnp.array(positions)].set(2.0))


def as_bytes(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def test_retention_is_against_the_start_so_slow_forgetting_is_caught():
    guard = Guard(optax.sgd(1.0), ANCHORS, Bounds(retention=-0.2), check_every=1)
    state, reasons = guard.init(START), []
    for position in range(3):
        before = state.params
        state, report = update(guard, state, forgetting(position), 0.0)
        reasons.append(int(report.verdict.reason))
    assert reasons == [Reason.NONE, Reason.NONE, Reason.OUTSIDE_BOUNDS]
    assert report.verdict.canary == Canary.RETAINED_BEHAVIOR
    assert as_bytes(state.params) == as_bytes(before)
    assert "retention of the anchors' tokens changed by -0.300" in guard.explain(state)


def test_drift_is_against_the_last_accepted_state():
    guard = Guard(optax.sgd(1.0), ANCHORS, Bounds(drift=3.0), check_every=1)
    state = guard.init(START)
    for _ in range(3):
        state, report = update(guard, state, -2 * START, 0.0)
        assert report.verdict.reason == Reason.NONE
    state, report = update(guard, state, -4 * START, 0.0)
    assert (report.verdict.reason, report.verdict.canary) == (
        Reason.OUTSIDE_BOUNDS,
        Canary.LOGIT_DRIFT,
    )


def test_a_failed_check_returns_parameters_and_moments_to_the_snapshot():
    guard = Guard(optax.adam(0.6), ANCHORS, check_every=2)
    state = guard.init(START)
    start = as_bytes(state.current)
    state, report = update(guard, state, START, 0.0)
    assert not report.checked
    assert as_bytes(state.current) != start
    state, report = update(guard, state, START, 0.0)
    assert report.checked
    assert as_bytes(state.current) == start
    assert (state.step, state.scale, state.refusals) == (2, 0.5, 1)


def test_infinite_anchor_logits_are_refused():
    anchors = Anchors(
        Partial(lambda p: p), Partial(lambda x: jnp.where(x < 0, -jnp.inf, x)), jnp.arange(10)
    )
    guard = Guard(optax.sgd(1.0), anchors, check_every=1)
    _, report = update(guard, guard.init(START), forgetting(0), 0.0)
    assert report.verdict.reason == Reason.NON_FINITE_MEASUREMENT


def test_no_run_of_nan_steps_gets_through_and_the_run_stops_with_a_reason():
    guard = Guard(optax.adamw(0.01), ANCHORS, check_every=4, patience=40, warn=False)
    state, _ = update(guard, guard.init(START), START, 0.0)
    before, scales = as_bytes(state.current), []
    for _ in range(40):
        state, report = update(guard, state, START * jnp.nan, 0.0)
        scales.append(float(report.scale))
    state, _ = update(guard, state, START, 0.0)
    assert as_bytes(state.current) == before
    assert {*scales} == {1}
    assert state.halted
    assert "NaN" in guard.explain(state)


def test_every_row_comes_once_an_epoch():
    rows = np.concatenate(
        [shuffled_rows(jax.random.key(0), jnp.int32(step), 10, 4) for step in range(5)]
    )
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert list(rows[:10]) != list(rows[10:])


def test_a_checkpoint_of_another_shape_is_refused_by_name(tmp_path):
    save_checkpoint(tmp_path / "c", {"weights": jnp.ones(3)})
    with pytest.raises(FormatError, match=r"no weights of float32\[4\]"):
        restore_checkpoint(tmp_path / "c", {"weights": jnp.ones(4)})
