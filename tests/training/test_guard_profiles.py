"""The default profile's other canaries, its explanations and its observe-only mode."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from cmfjax.errors import InputError
from cmfjax.training import Bounds, Canary, Guard, ModelAnchors, Reason, mixed_rows
from tests.support.strictness import strict_dtypes  # noqa: F401

# The parameters are the logits of 2 anchors of 3 positions, which predict tokens 0 to 5.
START = np.eye(6, dtype=np.float32).reshape(2, 3, 6)
TOKENS = np.arange(6, dtype=np.int32).reshape(2, 3)
ANCHORS = ModelAnchors(
    lambda params, rows: params[rows],
    np.arange(2),
    labels=np.where(TOKENS < 4, TOKENS, -1),
    protected=TOKENS == 3,
    probes=np.where(TOKENS == 4, TOKENS, -1),
    goals=np.where(TOKENS == 5, TOKENS, -1),
)
GUARD = Guard(optax.sgd(1.0), ANCHORS, Bounds(retention=-0.25, drift=5, spike=50), peak_growth=1)
init, update = jax.jit(Guard.init), jax.jit(Guard.update)


def forgetting(*tokens, by=2):
    return START * np.isin(TOKENS, tokens)[..., None] * np.float32(by)


@pytest.mark.parametrize(
    ("grads", "reason", "canary", "words"),
    [
        (forgetting(1), 0, 0, "no update was refused"),
        (forgetting(1, 2), 2, 2, "-0.500, and the bound is -0.25; anchor 0, position 1 lost 'b'"),
        (forgetting(3), 6, 2, "anchor 1, position 0 lost 'd' (token 3) and now gives 'a'"),
        (forgetting(4), 2, 1, "probes answered changed by -1.000"),
        (forgetting(5), 7, 4, "a goal changed: anchor 1, position 2 lost 'f'"),
        (
            forgetting(2, by=-9),
            2,
            3,
            "the bound is 5; the largest drift is at anchor 0, position 2",
        ),
        (forgetting(3, 4, 5), 2, 1, "probes"),
    ],
)
def test_each_canary_names_what_was_lost(grads, reason, canary, words):
    state, report = update(GUARD, init(GUARD, START), grads, 0.0)
    assert (report.verdict.reason, report.verdict.canary) == (reason, canary)
    assert words in GUARD.explain(state, "abcdef".__getitem__)
    assert np.array_equal(state.params, START) == bool(reason)
    assert state.refusals_by_reason[reason] == min(reason, 1)


@pytest.mark.parametrize(
    ("limit", "reason"),
    [("memory", Reason.MEMORY_LIMIT_EXCEEDED), ("work", Reason.WORK_LIMIT_EXCEEDED)],
)
def test_a_resource_limit_refuses(limit, reason):
    guard = replace(GUARD, bounds=Bounds(**{limit: 100}))
    state, report = update(guard, init(GUARD, START), 0 * START, 0.0)
    assert report.verdict.reason == reason
    assert "the limit is 100" in guard.explain(state)


def test_a_gradient_spike_is_dropped_and_does_not_raise_the_peak():
    state, _ = update(GUARD, init(GUARD, START), -1e-3 * START, 0.0)
    before = state.params
    for _ in range(2):
        state, report = update(GUARD, state, -0.1 * START, 0.0)
        assert (report.verdict.reason, report.verdict.canary) == (2, Canary.NONE)
        assert report.spike == pytest.approx(100)
    np.testing.assert_array_equal(state.params, before)


def test_observing_changes_nothing_and_suggests_bounds_that_pass_the_same_run():
    run = [forgetting(0), forgetting(1, 4), forgetting(2, by=-8)]
    observer = replace(GUARD, observe=True)
    state = init(GUARD, START)
    with pytest.raises(InputError, match="completed check"):
        observer.suggest_bounds(state)
    for grads in run:
        state, _ = update(observer, state, grads, 0.0)
    np.testing.assert_array_equal(state.accepted.params, START - sum(run))
    assert (state.refusals, state.scale) == (2, 1)

    tuned = replace(GUARD, bounds=observer.suggest_bounds(state, margin=1.1))
    assert tuned.bounds.retention == pytest.approx(-0.8)
    state = init(GUARD, START)
    for grads in run:
        state, _ = update(tuned, state, grads, 0.0)
    assert state.refusals == 0
    assert update(tuned, state, forgetting(3, by=-12), 0.0)[0].refusals == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"protected": TOKENS == 4}, "anchor 1, position 1 is protected but has no label"),
        ({"labels": TOKENS + 1}, "anchor 1, position 2 expects a token beyond the 6 logits"),
        ({"labels": TOKENS - 9}, "nothing is guarded"),
        ({"labels": TOKENS * 1.0}, "labels must be integer"),
        ({"goals": TOKENS[0]}, r"goals must be integer\[2, 3\]"),
        ({"inputs": np.arange(3)}, "inputs need 2 rows"),
        ({"apply": lambda params, rows: params[rows, 0]}, "one vector of logits for each label"),
    ],
)
def test_mistaken_anchors_are_named_at_setup(change, words):
    with pytest.raises(InputError, match=words):
        replace(GUARD, anchors=replace(ANCHORS, **change)).init(jax.numpy.asarray(START))


def test_a_protected_label_that_the_model_already_misses_is_reported():
    with pytest.warns(UserWarning, match="protect nothing; the first is at anchor 1, position 0"):
        GUARD.init(jax.numpy.asarray(START - forgetting(3)))


def test_mixing_gives_each_set_its_share_and_its_own_epochs():
    draw = jax.jit(jax.vmap(lambda step: mixed_rows(jax.random.key(0), step, (12, 2), (3, 1))))
    replay, anchors = (np.ravel(rows).tolist() for rows in draw(np.arange(4)))
    assert sorted(replay) == list(range(12))
    assert sorted(anchors[:2]) == sorted(anchors[2:]) == [0, 1]
