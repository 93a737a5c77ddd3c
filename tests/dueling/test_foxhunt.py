"""The cases with which foxhunt tests its CUDA kernels, in its layouts and at its tolerances."""

import jax
import numpy as np
import pytest

from cmfjax import dueling
from tests.dueling import reference
from tests.dueling.reference import close
from tests.support.strictness import strict_dtypes  # noqa: F401

BRANCHES = (4, 3, 3, 3)
UNIT, SIGNED = np.float32([0, 1]), np.float32([-1, 0, 1])
MILD = [[0.1, 0], [0.3, 0.2], [0, 0], [-0.2, -0.1]]
OPPOSED = [[3, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 3]]
SLOPES = (1, 2, 3, 0.5)


def one_sample(value, first_branch, others=1):
    """Only the first of four branches has advantages."""
    buffer = np.concatenate([np.ravel(first_branch), np.zeros(3 * others * len(value))])
    branches = (4, others, others, others)
    return np.float32([value]), dueling.split_branch_major(buffer, branches, len(value))


def first_q(value, first_branch, atoms):
    return np.asarray(dueling.expected_q(*one_sample(value, first_branch), (atoms,) * 4)[0][0])


def ranges(low, high, step, batch=1):
    return dueling.atoms_from_ranges(np.tile([low, high, step], (batch, 4, 1)), 3)


def observe(value, branches):
    """Eight samples of 51 atoms, filled by broadcasting."""
    parts = [np.broadcast_to(x, (8, n, 51)) for x, n in zip(branches, BRANCHES, strict=True)]
    advantages = dueling.split_branch_major(np.concatenate(parts, axis=None), BRANCHES, 51)
    return dueling.Diagnostics.init(4).update(np.full((8, 51), value), advantages)


def ramps():
    return [
        k * (np.arange(n) - (n - 1) / 2)[:, None] for k, n in zip(SLOPES, BRANCHES, strict=True)
    ]


def test_centering_removes_the_mean_of_each_atom():
    [centered] = dueling.center([np.float32(MILD)])
    close(np.float32(MILD) - centered, [[0.05, 0.025]] * 4, 1e-6)
    close(centered.sum(0), [0, 0], 1e-6)


def test_means_are_taken_before_centering():
    seen = observe(0.3, [0.1, 0.05, -0.02, -0.05])
    close(seen.value_mean, 0.3)
    close(seen.advantage_mean, [0.1, 0.05, -0.02, -0.05])


def test_expected_q_on_two_atoms_is_a_sigmoid():
    upper_lead = np.array([-0.075, -0.075, 0.025, 0.125])
    close(first_q([0.5, 0.5], MILD, UNIT), 1 / (1 + np.exp(-upper_lead)))


def test_the_barrier_has_a_gradient_when_all_actions_tie():
    def barrier(streams):
        return dueling.gap_barrier(dueling.expected_q(*streams, SIGNED), health=1.0)[0, 0]

    streams = one_sample([0, 0, 0], np.zeros((4, 3)), others=3)
    shortfall, (value_grad, advantage_grads) = jax.jit(jax.value_and_grad(barrier))(streams)
    close(shortfall, 0.05)
    close(value_grad, np.zeros((1, 3)))
    close(advantage_grads[0][0], np.outer([-1, 1, 0, 0], SIGNED) / 3)


def test_a_dominant_value_shrinks_the_q_gap():
    def gap(value):
        streams = one_sample(value, [[0, 0, 0], [0, 0, 0], [0, 0, 5], [0, 0, 0]], others=3)
        return dueling.q_gap(dueling.expected_q(*streams, ranges(-1, 1, 1)))[0, 0]

    assert 0 <= gap([10, 0, 0]) < 0.5 * gap([0, 0, 0]) < np.inf


def test_no_readiness_and_full_utilisation_give_q90():
    value, advantages = one_sample([0, 0, 0], OPPOSED)
    scores = dueling.quantile_blend(value, advantages, ranges(-1, 1, 1), 0.0, 1.0)
    close(scores[0], reference.quantile(value, advantages[0], SIGNED, 0.9))
    close(scores[0], [[0, 1, 1, 1]])
    assert sum(x.size for x in scores) == 7


def test_concatenation_scales_q_to_the_trunk_rms():
    value, advantages = one_sample([0, 0, 0], OPPOSED)
    q = dueling.expected_q(value, advantages, ranges(-1, 1, 1))[0]
    close(dueling.concat_q(np.float32([[1, 2]]), q, rms=1.0), [[1, 2, -(2**0.5), 0, 0, 2**0.5]])


def test_advantages_change_q_but_not_the_value_mean():
    first = np.float32([[1, 0], [0, 1], [-1, 0], [0, -1]])
    pair = first, first[:, ::-1]
    for advantage in pair:
        seen = dueling.Diagnostics.init(4).update(*one_sample([0.5, 0.5], advantage))
        close([seen.value_mean, seen.advantage_mean[0]], [0.5, 0])
    assert np.ptp([first_q([0.5, 0.5], x, UNIT) for x in pair], axis=0).max() > 1e-5


def test_shifting_the_value_leaves_q():
    advantage = [[1, 0], [0, 2], [-1, -1], [0.5, 0]]
    q = first_q([0.2, -0.3], advantage, UNIT)
    close(first_q([10.2, 9.7], advantage, UNIT), q, 1e-4)
    assert np.ptp(q) > 1e-3


def test_zero_advantages_give_equal_q():
    close(first_q([0, 0, 0], np.zeros((4, 3)), SIGNED), np.zeros(4))
    mass = np.exp([1.5, -0.7, 0.3])
    close(first_q([1.5, -0.7, 0.3], np.zeros((4, 3)), SIGNED), [mass @ SIGNED / mass.sum()] * 4)


def test_thompson_always_takes_a_dominant_action():
    advantages = [np.zeros((1000, n, 3), np.float32) for n in BRANCHES]
    advantages[0][..., 2] = [-100, -100, 300, -100]

    @jax.jit
    def act(key, advantages, atoms):
        actions = dueling.thompson(key, np.zeros((1000, 3)), advantages, atoms, temperature=0.0)
        return dueling.encode_actions(actions, BRANCHES)

    numbers = act(jax.random.key(0), advantages, ranges(-0.1, 0.1, 0.1, batch=1000))
    assert set(np.asarray(numbers) // 27) == {2}


def test_the_first_variance_replaces_the_initial_one():
    close(observe(2.0, ramps()).advantage_variance, [1.25, 8 / 3, 6, 1 / 6], 1e-4)


def test_value_share():
    close(observe(2.0, ramps()).value_share, [4 / 7, 0.5, 0.4, 0.8], 1e-4)


def test_the_clip_bound_is_one_and_a_half_p99():
    hashed = (np.arange(8)[:, None, None] * 7919 ^ np.arange(51) * 31337) % 2003
    jitter = (hashed / 1001.5 - 1) * 0.01
    bound = observe(0.0, [np.arange(n)[:, None] + jitter for n in BRANCHES]).clip_bound
    assert bound == pytest.approx(1.51 * 1.5, abs=0.2)
    # Centering removes the jitter, which is the same for every action.
    close(bound, 2.25)
