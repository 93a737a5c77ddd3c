from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from cmfjax.training import Reason, shuffled_rows, strict

KEY = jax.random.key(0)


def epochs(rows, count):
    return np.asarray(jax.vmap(lambda step: shuffled_rows(KEY, step, rows, rows))(np.arange(count)))


@pytest.mark.parametrize("rows", [1, 2, 7, 1000])
def test_an_epoch_has_every_row_once(rows):
    assert (np.sort(epochs(rows, 3)) == np.arange(rows)).all()


def test_every_order_is_equally_likely_and_neighbours_are_parted():
    counts = np.unique(epochs(4, 4800), axis=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 0.001
    [order] = epochs(20_000, 1)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.03


def largest_result(function, *arguments):
    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            inner = [*jax.extend.core.jaxprs_in_params(equation.params)]
            yield from (size for own in inner for size in sizes(own))
            yield from (0 if inner else out.aval.size for out in equation.outvars)

    return max(sizes(jax.make_jaxpr(function)(*arguments).jaxpr))


def roster_of(count):
    pairs = [([2, 3 + n % 10], [3 + n // 10, 4]) for n in range(count)]
    return strict.build_roster(pairs, [([5], [6, 7]), ([8], [9, 10, 11])], retention=-1)


def logits(table, tokens, *_):
    return table[tokens]


def step(roster, state, rows):
    ports = strict.select(roster, state.coordinates, rows=rows)

    def loss(table):
        return strict.objective_loss(ports, strict.view_logits(logits, table, ports.columns))

    (value, terms), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    return guard_of(roster).update(state, grads, value, ports)[1], terms


def guard_of(roster):
    return strict.StrictGuard(optax.sgd(1e-3), logits, roster, 10**9)


TABLE = np.random.default_rng(0).normal(size=(16, 16)).astype(np.float32)


def test_no_array_of_a_step_grows_with_the_rows_left_out():
    draws = (partial(shuffled_rows, KEY, rows=rows, batch=32) for rows in (100, 10**9))
    assert len({largest_result(draw, 0) for draw in draws}) == 1
    sizes = {
        largest_result(step, roster, guard_of(roster).init(TABLE), np.arange(3))
        for roster in map(roster_of, (4, 100))
    }
    assert len(sizes) == 1


def test_a_batch_has_the_objective_of_a_roster_of_its_rows():
    small, large = roster_of(3), roster_of(40)
    state = guard_of(small).init(TABLE)
    verdict, terms = jax.jit(step)(large, state, jnp.array([41, 2, 0, 40, 1]))
    assert verdict.reason == Reason.NONE and terms.execution > 0
    np.testing.assert_allclose(terms, jax.jit(step)(small, state, None)[1], rtol=1e-5)
    for wrong in (42, -1):
        verdict, terms = jax.jit(step)(large, state, jnp.array([wrong, 2, 0, 40, 1]))
        assert verdict.reason == Reason.INCOMPLETE_OPERANDS and not any(terms)
    foreign = strict.select(small, state.coordinates, rows=jnp.arange(2))
    assert guard_of(large).update(state, TABLE, 0.0, foreign)[1].reason == 5
