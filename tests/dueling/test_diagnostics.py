from dataclasses import FrozenInstanceError

import jax
import numpy as np
import pytest

from cmfjax.dueling import Diagnostics, DiagnosticSettings
from tests.dueling import reference
from tests.dueling.reference import BATCH, close
from tests.support.strictness import strict_dtypes  # noqa: F401

FIRST, SECOND = reference.streams(0), reference.streams(1)
START = Diagnostics.init(2)


def measure(value, advantages, actions=None):
    centered = [x - x.mean(1, keepdims=True, dtype=float) for x in advantages]
    picks = [x.mean(-1).argmax(-1) for x in centered] if actions is None else actions.T
    picked = np.abs([x[np.arange(BATCH), a].mean() for x, a in zip(centered, picks, strict=True)])
    p99 = np.percentile(np.abs(np.concatenate(centered, axis=None)), 99)
    share = abs(value.mean()) / (abs(value.mean()) + picked + 1e-6)
    return np.array([x.var(1).mean() for x in advantages]), share, 1.5 * p99


def test_the_first_batch_replaces_and_later_ones_blend():
    batches = jax.tree.map(lambda *x: np.stack(x), FIRST, SECOND)
    seen, _ = jax.lax.scan(lambda state, x: (state.update(*x), None), START, batches)
    found = seen.advantage_variance, seen.value_share, seen.clip_bound
    for x, a, b, rate in zip(
        found, measure(*FIRST), measure(*SECOND), (0.05, 0.05, 0.01), strict=True
    ):
        close(x, (1 - rate) * a + rate * b)
    close(seen.value_mean, SECOND.value.mean())
    assert seen.count == 2
    with pytest.raises(FrozenInstanceError):
        seen.count = 0


def test_an_observation_equal_to_the_initial_value_still_counts():
    seen = START.update(*jax.tree.map(np.zeros_like, FIRST))
    assert seen.clip_bound == np.float32(0.1)
    close(seen.update(*FIRST).advantage_variance, 0.05 * measure(*FIRST)[0])


def test_the_share_can_follow_the_actions_taken():
    actions = np.tile([1, 2], (BATCH, 1))
    close(START.update(*FIRST, actions).value_share, measure(*FIRST, actions)[1])


def test_the_bound_is_clamped():
    assert START.update(*FIRST, settings=DiagnosticSettings(clip_max=2)).clip_bound == 2


def test_a_nan_batch_is_counted_and_left_out():
    spoiled = FIRST.advantages[0].copy()
    spoiled[3, 1, 2] = np.nan
    seen = START.update(FIRST.value, (spoiled, FIRST.advantages[1])).update(*SECOND)
    assert (seen.count, seen.skipped) == (1, 1)
    close(seen.clip_bound, measure(*SECOND)[2])
