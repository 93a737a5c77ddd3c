from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from cmfjax.training.strict import (
    Group,
    GroupKind,
    Policy,
    Row,
    admit,
    build_view,
    coordinates,
    critic_terms,
    objective_loss,
    parse_view,
    select,
)
from tools.examples import strict_roster as example

# A second, shorter episode in some groups shows that denominators count rows, not tokens.
SHORT = build_view(example.DOMAIN, [7, 8, 9], 1, masked=[0, 1, 2])
ROWS = [*example.ROWS, Row.of(SHORT, example.DOMAIN, origin=example.HISTORY)]
MEMBERS = dict(zip(GroupKind, [[0, 3], [0, 3], [0], [3], [0, 3], [1], [2], [0, 3]], strict=True))
GROUPS = [Group(kind, rows, len(rows)) for kind, rows in reversed(MEMBERS.items())]
ROSTER = admit(ROWS, replace(example.OBJECTIVE, groups=GROUPS), example.DOMAIN, example.TASK)
rng = np.random.default_rng(0)
LOGITS = rng.normal(size=(4, 21, 30))
LOG_P, BASELINES = -rng.random((2, 4, 6))
FREE, EDITS = rng.random((2, 4, 6)) < 0.6
RETURNS, COSTS, WEIGHTS = np.array([[2, 0, 0, -1], [30, 0, 0, 80], [0.5, np.nan, np.nan, 1.5]])


@jax.jit
def evaluate(cursor):
    def loss(log_p, baselines):
        policy = Policy(
            log_probabilities=log_p,
            baselines=baselines,
            free=FREE,
            edits=EDITS,
            returns=RETURNS,
            costs=COSTS,
            importance=WEIGHTS,
        )
        return objective_loss(select(ROSTER, cursor), jax.numpy.asarray(LOGITS), policy)

    return jax.value_and_grad(loss, (0, 1), has_aux=True)(LOG_P, BASELINES)


def nll(row, name, branch=None):
    columns = parse_view(ROWS[row].data).columns
    labels = getattr(columns, name)
    slots = np.flatnonzero(labels >= 0 if branch is None else columns.branch_ids == branch)
    return -log_softmax(LOGITS[row], 1)[slots, labels[slots]].mean()


def test_the_nine_terms_match_float64():
    def both(term):
        return (term(0) + term(3)) / 2

    wanted = [
        both(lambda r: nll(r, "mask_labels")),
        both(lambda r: nll(r, "ar_labels")),
        np.mean([nll(0, "branch_labels", branch) for branch in range(3)]),
        -LOG_P[3, EDITS[3]].sum(),
        both(lambda r: nll(r, "retention_labels")),
        nll(1, "retention_labels") + nll(2, "retention_labels"),
        both(lambda r: -WEIGHTS[r] * (RETURNS[r] - BASELINES[r]) @ LOG_P[r]),
        both(lambda r: ((BASELINES[r, FREE[r]] - RETURNS[r]) ** 2).sum()),
        both(lambda r: WEIGHTS[r] * COSTS[r] / 100 * LOG_P[r].sum()),
    ]
    (total, terms), _ = evaluate(coordinates(1))
    np.testing.assert_allclose(terms, wanted, rtol=1e-5)
    assert total == pytest.approx(np.dot(wanted, [*[1] * 6, 1 / 3, 1 / 9, 1]), rel=1e-5)


def test_the_actor_holds_its_baseline_constant_and_the_critic_has_no_importance_weight():
    by_choice, by_baseline = map(np.asarray, evaluate(coordinates(1))[1])
    for r in (0, 3):
        advantage = RETURNS[r] - BASELINES[r]
        wanted = WEIGHTS[r] * (COSTS[r] / 100 - advantage / 3) / 2 - (r == 3) * EDITS[r]
        np.testing.assert_allclose(by_choice[r], wanted, atol=1e-6)
        np.testing.assert_allclose(by_baseline[r], -advantage * FREE[r] / 9, atol=1e-6)
    assert not by_choice[1:3].any() and not by_baseline[1:3].any()


def test_a_failed_selection_gives_no_loss_and_no_gradient():
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(evaluate(coordinates(4))))


def test_each_member_has_its_own_critic_term():
    policy = Policy(
        log_probabilities=LOG_P,
        baselines=BASELINES,
        free=FREE,
        edits=EDITS,
        returns=RETURNS,
        costs=COSTS,
        importance=WEIGHTS,
    )
    terms, total = critic_terms(ROSTER, jax.tree.map(jax.numpy.asarray, policy))
    wanted = [((BASELINES[row] - RETURNS[row])[FREE[row]] ** 2).sum() / 2 for row in (0, 3)]
    np.testing.assert_allclose(terms, wanted, rtol=1e-6)
    assert total == np.float32(terms[0]) + np.float32(terms[1])
