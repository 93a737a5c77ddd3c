"""The composite selector, and the atom statistics."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from cmfjax.dueling import atom_statistics, quantile_blend, select_actions
from cmfjax.errors import InputError

KEY, ATOMS, N = jax.random.key(0), np.array([-1.0, 0, 1], np.float32), 4000


def certain(*atoms):
    """A branch whose actions each have all their mass on one atom, whatever the centering."""
    shares = np.eye(3, dtype=np.float32)[list(atoms)]
    return np.tile(300 * shares, (N, 1, 1))


VALUE, BRANCHES = np.zeros((N, 3), np.float32), (certain(0, 1, 2, 0), certain(2, 0, 0))


def select(**settings):
    return jax.device_get(select_actions(KEY, VALUE, BRANCHES, ATOMS, **settings))


def test_gaps_and_convictions_follow_the_legal_q_values():
    chosen = select()
    assert (chosen.actions == [[2, 0]]).all()
    np.testing.assert_allclose([chosen.gaps[0], chosen.convictions[0]], [[1, 2], [0.5, 1]])
    chosen = select(legal=([True, False, False, True], [False, True, False]))
    assert (chosen.gaps[0].tolist(), chosen.convictions[0].tolist()) == ([0, np.inf], [0, 1])


def test_each_branch_explores_at_its_own_rate():
    chosen = select(epsilon=0.4, epsilon_scales=[0.5, 2], legal=([1, 1, 1, 0], None))
    changed = (chosen.actions != chosen.intents).mean(0)
    np.testing.assert_allclose(changed, [0.2 * 2 / 3, 0.8 * 2 / 3], atol=0.025)
    assert set(chosen.actions[:, 0]) == {0, 1, 2}
    chosen = select(epsilon=np.arange(N) % 2.0)
    assert (chosen.actions[::2] == [[2, 0]]).all() and len(set(chosen.actions[1::2, 0])) == 4


def test_a_gap_below_the_threshold_gives_the_default_if_it_is_legal():
    thresholds = np.resize([0.9, 1.1], N)
    chosen = select(gap_threshold=thresholds, default_action=3)
    assert (chosen.actions[:2].tolist(), chosen.intents[1, 0]) == ([[2, 0], [3, 0]], 2)
    chosen = select(gap_threshold=thresholds, default_action=3, legal=([1, 1, 1, 0], None))
    assert (chosen.actions[:, 0] == 2).all()


def test_later_branches_follow_boltzmann():
    shares = np.bincount(select(boltzmann_temperature=2.0).actions[:, 1]) / N
    np.testing.assert_allclose(shares, softmax([0.5, -0.5, -0.5]), atol=0.025)


def test_the_gap_reads_the_value_stream_and_nan_gives_no_action():
    advantage = np.zeros((3, 4, 3), np.float32)
    advantage[:, 2, 2] = 5
    value = np.array([[0, 0, 0], [10, 0, 0], [np.nan, 0, 0]], np.float32)
    chosen = jax.jit(select_actions)(KEY, value, (advantage,), ATOMS, epsilon=1.0)
    q = softmax(value[:2, None] + advantage[:2] - advantage[:2].mean(1, keepdims=True), -1) @ ATOMS
    np.testing.assert_allclose(chosen.gaps[:2, 0], q[:, 2] - q[:, 0], atol=1e-6)
    assert (chosen.gaps[1, 0] < chosen.gaps[0, 0] / 2, chosen.actions[2, 0]) == (True, -1)


@pytest.mark.parametrize(
    "wrong",
    [{"epsilon": 1.5}, {"epsilon_scales": [1.0]}, {"default_action": 4}, {"gap_threshold": -1}],
)
def test_bad_settings_are_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        select(**wrong)


def test_atom_statistics_match_float64_and_feed_the_blend():
    rng = np.random.default_rng(0)
    value, branches = 2 * rng.normal(size=(4, 8)), [rng.normal(size=(4, n, 8)) for n in (2, 3)]
    value[0, 0], value[3, 0] = 99, np.nan
    logits = [value[:, None] + x - x.mean(1, keepdims=True) for x in branches]
    shares = softmax(np.concatenate(logits, 1), -1)[:3]
    found = atom_statistics(value, branches)
    np.testing.assert_allclose(found.entropy[:3], entropy(shares, axis=-1).mean(1), atol=1e-5)
    np.testing.assert_allclose(found.utilisation[:3], (shares >= 1 / 16).mean((1, 2)), rtol=1e-6)
    assert (found.utilisation[0], np.isnan(found.utilisation[3])) == (1 / 8, True)

    flat = np.zeros(8), [np.zeros((2, 8))]
    used = atom_statistics(*flat, threshold=1).utilisation
    assert (used, quantile_blend(*flat, np.arange(8.0), 0.0, used)[0][0]) == (1, 7)
