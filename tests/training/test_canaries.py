"""The metrics and the join against plain loops over float64 and Python's own integers."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from cmfjax.training import Anchors, ModelAnchors, metrics
from cmfjax.training.strict import words
from cmfjax.training.strict.resources import Budget, judge_exactly
from cmfjax.training.thresholds import Rule, tabulate

N, V, TOP = 9, 5, 2**64 - 1


def readable(case, position):
    return np.isfinite([case.old[position], case.new[position]]).all()


def correctness(case, position, token):
    return [int(logits[position].argmax() == token) for logits in (case.old, case.new)]


# Each returns its reason, its availability, its measurement and its work.
def obligations(case, expected, uncompensated):
    asked = np.flatnonzero(expected >= 0)
    if not case.witnessed or not all(readable(case, p) for p in asked):
        return 7, 1, 0.0, 36 * V
    pairs = [correctness(case, p, expected[p]) for p in asked]
    if uncompensated:
        lost = pairs.count([1, 0])
        return 7 * (lost > 0), 2, -(lost / 3), 36 * V
    return 0, 2, sum(new - old for old, new in pairs) / 3, 36 * V


def retention(case):
    change = done = reason = 0
    for p in np.flatnonzero(case.labels >= 0):
        if case.labels[p] >= V or not readable(case, p):
            unfinished = case.labels[p] >= V or case.protected[p:].any()
            return 5 if unfinished else 1, 1, 0.0, 2 * V * done
        old, new = correctness(case, p, case.labels[p])
        change, done = change + new - old, done + 1
        reason = 6 if case.protected[p] and old > new else reason
    return (reason, 2, change / done, 2 * V * done) if done else (5, 1, 0.0, 0)


def drift(case):
    largest, done = 0.0, 0
    for p in np.flatnonzero(case.watched):
        if not readable(case, p):
            return 1, 1, largest, (8 * V + 2) * done
        change = log_softmax(case.new[p]) - log_softmax(case.old[p])
        largest, done = max(largest, np.abs(change).max()), done + 1
    return (0, 2, largest, (8 * V + 2) * done) if done else (5, 1, 0.0, 0)


def reference(case):
    utility, goal = obligations(case, case.probes, False), obligations(case, case.goals, True)
    results = [utility, retention(case), drift(case), goal]
    work = case.earlier + 5 + (0 if case.blocked else sum(result[3] for result in results))
    overflowed, work, last = work > TOP, min(work, TOP), case.rules[4]
    share = max(float(case.memory) / last.memory_limit, float(work) / float(last.work_limit))
    results = [(case.blocked, 0, 0.0, 0)] * 5 if case.blocked else [*results, (0, 2, share, 0)]
    reasons = []
    for (reason, _, value, _), rule in zip(results, case.rules, strict=True):
        reason = reason or 2 * (not rule.lower <= value <= rule.upper)
        reason = reason or 3 * (case.memory > rule.memory_limit)
        of_work = 8 if overflowed else 4 * (work > rule.work_limit)
        reasons.append(min(filter(None, (reason, of_work)), default=0))
    winner = min(((r, kind) for kind, r in enumerate(reasons, 1) if r), default=(0, 0))
    return winner, reasons, [r[1] for r in results], [r[2] for r in results], work


def random_case(seed):
    rng = np.random.default_rng(seed)

    def rarely(value, otherwise, chance=0.06):
        return value if rng.random() < chance else otherwise

    def pick(*options):
        return options[rng.integers(len(options))]

    # Whole numbers make ties, where the lowest token must win.
    old = rng.integers(4, size=(N, V)).astype(float)
    new = old + rng.integers(-2, 3, size=(N, V)) * (rng.random((N, 1)) < pick(0, 0.2, 0.8))

    def expected(asked):
        return np.where(asked, np.where(rng.random(N) < 0.7, old.argmax(1), 0), -100)

    labels = expected(rng.random(N) < rarely(0, 0.7))
    labels[3] = rarely(V, labels[3])
    probes, goals = (expected(rng.permutation(N) < 3) for _ in range(2))
    for logits in (old, new):
        logits[rng.integers(N), 1] += rarely(pick(np.nan, np.inf, -np.inf), 0, 0.1)
    earlier = rarely(TOP - int(rng.integers(900)), pick(0, 2**32 - 300, 2**40), 0.1)
    shares = (-1, -1, -1 / 3, -1 / 6, -1 / 7, -0.2, 0)
    edges = [(pick(*shares), rarely(0, 1)) for _ in range(2)]
    edges += [(rarely(0.1, 0), pick(1.2345, 9, 9)), (0, 0), (rarely(1e-3, 0), 1)]
    near = min(earlier + int(rng.integers(400, 800)), TOP)
    return SimpleNamespace(
        old=old,
        new=new,
        labels=labels,
        probes=probes,
        goals=goals,
        protected=(labels >= 0) & (rng.random(N) < 0.3),
        watched=rng.random(N) < rarely(0, 0.7),
        witnessed=rarely(False, True),
        earlier=earlier,
        blocked=rarely(pick(5, 9), 0),
        memory=2**33,
        rules=[Rule(*e, rarely(2**33 - 1, 2**33, 0.03), rarely(near, TOP)) for e in edges],
    )


@jax.jit
def judge(
    limits, budget, earlier, old, new, labels, probes, goals, protected, watched, witnessed, blocked
):
    sight = metrics.compare_logits(old, new)
    measured = [
        metrics.symbolic_utility(sight, probes, limits.utility, witnessed),
        metrics.retained_behavior(sight, labels, protected, limits.retention),
        metrics.logit_drift(sight, watched, limits.drift),
        metrics.goal_chain(sight, goals, witnessed),
    ]
    return judge_exactly(measured, budget, earlier, False, blocked)


def test_metrics_tallies_and_the_join_match_float64():
    winners = set()
    for seed in range(1000):
        case = random_case(seed)
        operands = {k: v for k, v in vars(case).items() if k not in ("rules", "memory", "earlier")}
        limits = tabulate(case.rules, N), Budget.of(case.rules, case.memory)
        verdict = jax.device_get(judge(*limits, words.to_words(case.earlier), **operands))
        winner, reasons, availability, measurements, work = reference(case)
        found = verdict.findings
        assert (verdict.reason, verdict.canary) == winner, seed
        assert (list(found.reason), list(found.availability)) == (reasons, availability), seed
        assert words.from_words(verdict.work) == work, seed
        np.testing.assert_allclose(found.measurement, measurements, rtol=1e-6, atol=2e-6)
        assert np.signbit(found.measurement[3]) == (availability[3] == 2), seed
        winners.add(winner[0])
    assert winners == set(range(10))


def test_bounds_are_rounded_inward():
    limits = tabulate([Rule(-1 / 3, 1 / 3), Rule(-0.3, 0.3), *[Rule(0.7, 1.1)] * 3], 10)
    assert limits.utility[3].tolist() == [-1, 1]
    assert limits.retention[9:].tolist() == [[-2, 2], [-3, 3]]
    assert 0.7 <= float(limits.drift[0]) < 0.7000001
    assert 1.0999998 < float(limits.drift[1]) <= 1.1


@pytest.mark.parametrize(("a", "b"), [(2**32 - 1, 2**32 - 1), (70_000, 8 * 262_144 + 2), (0, 5)])
def test_products_carry_into_the_high_word(a, b):
    assert words.from_words(words.multiply(jnp.uint32(a), b)) == a * b


def whole_model(labels):
    return ModelAnchors(lambda params, rows: params[rows], np.arange(len(labels)), labels)


def split_model(labels):
    return Anchors(lambda params: params, lambda features: features, labels)


@pytest.mark.parametrize("vocabulary", [7, 5000])
@pytest.mark.parametrize("make", [whole_model, split_model])
def test_measurements_match_float64_across_chunks(make, vocabulary):
    old, new = np.random.default_rng(0).normal(size=(2, 301, vocabulary))
    new += 20
    anchors = make(np.zeros(301, np.int32))
    look = jax.jit(lambda a, b: anchors.look((a,), a, (b,), b))
    sight = look(old, new)
    np.testing.assert_array_equal(sight.candidate, new.argmax(1))
    faulty = np.where(np.arange(vocabulary) == 3, np.nan, new)
    assert (look(old, faulty).candidate == -1).all()
    wanted = np.abs(log_softmax(new, 1) - log_softmax(old, 1)).max(1)
    np.testing.assert_allclose(sight.drift, wanted, atol=1e-5)
