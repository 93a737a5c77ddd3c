import jax
import numpy as np
import pytest
from scipy.special import softmax

from cmfjax import dueling
from tests.dueling import reference
from tests.dueling.reference import ATOMS, close
from tests.support.strictness import strict_dtypes  # noqa: F401

KEY, DRAWS = jax.random.key(0), 20_000
NOT_THE_BEST = [np.array([True, True, False, True])]


def repeated(*row):
    return np.broadcast_to(np.float32(row), (DRAWS, *np.shape(row)))


def has_shares(actions, wanted):
    shares = np.bincount(np.asarray(actions)[:, 0], minlength=len(wanted)) / DRAWS
    close(shares, wanted, 0.015)
    assert not shares[np.equal(wanted, 0)].any()


Q = [repeated(0, 1, 3, 2)]


def test_greedy_takes_the_best_legal_action_of_each_sample():
    q = np.float32([[1, 3, 2], [5, 4, 6]]), np.float32([[1, 0], [0, 1]])
    assert dueling.greedy(q).tolist() == [[1, 0], [2, 1]]
    legal = np.array([[True, False, True], [False, True, False]]), None
    assert dueling.greedy(q, legal=legal).tolist() == [[2, 0], [1, 1]]


def test_only_a_key_breaks_ties_fairly():
    tied = [repeated(0, 1, 1, 1)]
    has_shares(dueling.greedy(tied), [0, 1, 0, 0])
    has_shares(dueling.greedy(tied, key=KEY), [0, 1 / 3, 1 / 3, 1 / 3])
    has_shares(dueling.greedy(tied, key=KEY, legal=NOT_THE_BEST), [0, 0.5, 0, 0.5])


def test_no_answer_is_minus_one_and_never_an_illegal_action():
    q = np.float32([[0, 1], [np.nan, 1], [np.nan, 1], [0, -np.inf]])
    legal = np.array([[False, False], [True, True], [False, True], [False, True]])
    assert jax.jit(dueling.greedy)([q], legal=[legal]).ravel().tolist() == [-1, -1, 1, 1]


def test_epsilon_explores_uniformly_among_legal_actions():
    has_shares(dueling.epsilon_greedy(KEY, Q, 0.0), [0, 0, 1, 0])
    has_shares(dueling.epsilon_greedy(KEY, Q, 0.3, legal=NOT_THE_BEST), [0.1, 0.1, 0, 0.8])


def test_branches_explore_independently():
    actions = np.asarray(dueling.epsilon_greedy(KEY, Q * 2, 0.5))
    assert abs(np.corrcoef(actions.T == 2)[0, 1]) < 0.03
    assert abs(np.corrcoef(actions.T)[0, 1]) < 0.03


def test_boltzmann_follows_the_softmax():
    has_shares(dueling.boltzmann(KEY, Q, 2.0), softmax([0, 0.5, 1.5, 1]))
    has_shares(dueling.boltzmann(KEY, Q, legal=NOT_THE_BEST), softmax([0, 1, -np.inf, 2]))
    has_shares(dueling.boltzmann(KEY, Q, 0.0), [0, 0, 1, 0])
    has_shares(dueling.boltzmann(KEY, [Q[0] + 1e7]), softmax([0, 1, 3, 2]))


def thompson(first, second, **options):
    """Between two actions with these probabilities on the atoms 0, 0.3 and 1."""
    logits = repeated(*np.log(np.add([first, second], 1e-30)))
    return dueling.thompson(KEY, logits.mean(1), [logits], [0, 0.3, 1], **options)


@pytest.mark.parametrize(
    ("options", "risky_share"),
    [
        ({"temperature": 1.0}, 0.2),
        ({"temperature": 0.0}, 0.2),
        ({"temperature": 0.0, "floor": 0.0}, 0),
        # A lucky draw scores 0.2 + 0.8 t, which passes the safe 0.3 at t = 0.125.
        ({"temperature": 0.12, "floor": 0.0}, 0),
        ({"temperature": 0.13, "floor": 0.0}, 0.2),
        ({"legal": [np.array([False, True])]}, 1),
    ],
)
def test_thompson_blends_the_mean_with_a_draw(options, risky_share):
    has_shares(thompson([0, 1, 0], [0.8, 0, 0.2], **options), [1 - risky_share, risky_share])


@pytest.mark.parametrize(("mean", "share"), [(0.59, 0.59), (0.61, 1)])
def test_the_temperature_floor_is_one_half(mean, share):
    # An unlucky draw scores (1 - t) x mean, which passes 0.3 at a mean of 0.6 only if t = 0.5.
    has_shares(thompson([0, 1, 0], [1 - mean, 0, mean], temperature=0.0), [1 - share, share])


def test_thompson_is_biased_only_with_first_index_ties():
    coin = [0.5, 0, 0.5]
    has_shares(thompson(coin, coin), [0.5, 0.5])
    has_shares(thompson(coin, coin, random_ties=False), [0.75, 0.25])


@pytest.mark.parametrize(
    ("readiness", "utilisation", "weights"),
    [(0, 1, [0, 0, 1]), (2, 0.5, [1, 0, 0]), (0.3, 0, [0, 1, 0]), (0.2, 0.25, [0.1, 0.5, 0.4])],
)
def test_the_quantile_blend(readiness, utilisation, weights):
    value, advantages = reference.streams(0)
    quantiles = [reference.quantile(value, advantages[1], ATOMS, p) for p in (0.1, 0.5, 0.9)]
    scores = dueling.quantile_blend(value, advantages, ATOMS, readiness, utilisation)
    close(scores[1], np.tensordot(weights, quantiles, 1))


def test_the_gap_is_between_the_two_best_legal_actions():
    q = np.float32([0, 1, 7, 3]), np.float32([2, 2]), np.float32([5])
    assert dueling.q_gap(q).tolist() == [4, 0, np.inf]
    legal = NOT_THE_BEST[0], np.array([False, True]), None
    assert dueling.q_gap(q, legal=legal).tolist() == [2, np.inf, np.inf]
    close(dueling.gap_barrier(q, health=0.5), [0, 0.025, 0])
    grads = jax.grad(lambda q: dueling.gap_barrier(q).sum())(q)
    close(np.concatenate(grads), [0, 0, 0, 0, -1, 1, 0])
