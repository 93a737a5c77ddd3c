"""Scalar and quantile heads, against rlax."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from cmfjax import dueling
from cmfjax.errors import InputError
from tests.dueling import reference

RNG = np.random.default_rng(0)
ACTIONS, REWARD = RNG.integers(4, size=32), 3 * RNG.standard_normal(32, np.float32)
DISCOUNT = RNG.choice(np.float32([0, 0.9, 1]), 32)


def returns(streams):
    """`[batch, quantiles, actions]`, as rlax has them."""
    value, [advantage] = streams
    return (value[:, None] + advantage - advantage.mean(1, keepdims=True)).swapaxes(1, 2)


def check(count, loss, rlax_loss):
    now, online, target = (reference.streams(seed, 32, (4,), count) for seed in range(3))

    def ours(now):
        targets = dueling.double_q_returns(online, target, REWARD, DISCOUNT)
        found = loss(*now, ACTIONS[:, None], targets)
        return found.mean, found.per_sample

    def theirs(now):
        with jax.numpy_rank_promotion("allow"):
            each = jax.vmap(rlax_loss)(
                *map(returns, (now, online, target)), ACTIONS, REWARD, DISCOUNT
            )
        return each.mean(), each

    both = (jax.jit(jax.value_and_grad(f, has_aux=True))(now) for f in (ours, theirs))
    chex.assert_trees_all_close(*both, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("huber", [np.inf, 0.5])
def test_a_scalar_head_is_double_q_learning(huber):
    def theirs(now, online, target, *step):
        error = rlax.double_q_learning(now[0], *step, target[0], online[0])
        return rlax.l2_loss(error) if huber == np.inf else rlax.huber_loss(error, huber)

    check(1, partial(dueling.td_loss, huber=huber), theirs)


@pytest.mark.parametrize("huber", [0, 1, 2.5])
def test_a_quantile_head_is_quantile_q_learning(huber):
    def theirs(now, online, target, *step):
        return rlax.quantile_q_learning(
            now, (jnp.arange(8) + 0.5) / 8, *step, online, target, huber
        )

    check(8, partial(dueling.quantile_loss, huber=huber), theirs)


def test_the_next_action_is_legal_and_a_terminal_state_is_unused():
    streams = np.float32([[1], [np.nan]]), (np.float32([[[3], [0], [-3]]] * 2),)
    legal = (np.array([False, True, True]),)
    [found] = dueling.double_q_returns(streams, streams, 2.0, np.float32([0.5, 0]), legal=legal)
    assert found.tolist() == [[2.5], [2]]
    with pytest.raises(InputError, match="quantile_loss"):
        dueling.td_loss(
            *reference.streams(0, 2, (4,), 3), np.zeros((2, 1), int), [np.zeros((2, 3))]
        )


@pytest.mark.parametrize(("head", "count"), [(dueling.ScalarHead, 1), (dueling.QuantileHead, 32)])
def test_heads_are_centered_and_chain_at_a_given_rms(head, count):
    head, trunk = head((4, 3), chained=True), 5 * RNG.standard_normal((2, 6), np.float32)
    streams, params = head.init_with_output(jax.random.key(0), trunk, 2.0)
    assert [x.shape for x in streams.advantages] == [(2, 4, count), (2, 3, count)]
    first, second = dueling.mean_q(*streams)
    np.testing.assert_allclose(second.mean(-1), streams.value.mean(-1), atol=1e-5)
    linked = np.hstack([trunk, 2 * first / np.sqrt((first**2).mean(-1, keepdims=True))])
    expected = linked @ params["params"]["advantage_1"]["kernel"]
    np.testing.assert_allclose(streams.advantages[1].reshape(2, -1), expected, atol=1e-4)
