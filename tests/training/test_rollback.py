"""The guard around a Linen model with batch statistics, dropout and accumulated gradients."""

from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cmfjax.training import Bounds, Guard, ModelAnchors, Reason, shuffled_rows


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(8)(x))
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(nn.relu(x)))


Y = np.arange(24, dtype=np.int32) % 3
X = (3 * np.eye(4)[Y] + np.random.default_rng(0).normal(size=(24, 4))).astype(np.float32)
ANCHORS = ModelAnchors(lambda p, stats, x: Net().apply({"params": p, **stats}, x), X[:6], Y[:6])
OPTIMIZER = optax.MultiSteps(optax.adamw(0.02), 3).gradient_transformation()
GUARD = Guard(OPTIMIZER, ANCHORS, Bounds(retention=-1, drift=5), check_every=1, min_scale=2**-60)


def train(guard, state, noise):
    rows = shuffled_rows(jax.random.key(0), state.step, 24, 8)
    rngs = {"dropout": jax.random.fold_in(jax.random.key(1), state.step)}

    def loss_fn(params):
        variables, x = {"params": params, **state.model_state}, jnp.asarray(X)[rows] + noise
        logits, stats = Net().apply(variables, x, True, rngs=rngs, mutable=["batch_stats"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(Y)[rows])
        return losses.mean(), stats

    (loss, stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return guard.update(state, grads, loss, model_state=stats)


step = jax.jit(train, donate_argnames="state")


@jax.jit
def start():
    variables = Net().init(jax.random.key(0), X)
    return GUARD.init(variables.pop("params"), variables)


def as_bytes(tree):
    return [np.array(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    ("noise", "reason"), [(np.nan, Reason.NON_FINITE_MEASUREMENT), (1e3, Reason.OUTSIDE_BOUNDS)]
)
def test_refusals_keep_every_byte_of_donated_state(noise, reason):
    state = start()
    untrained = as_bytes(state.model_state)
    for _ in range(4):
        donated = state
        state, _ = step(GUARD, state, 0.0)
    assert donated.step.is_deleted()
    assert state.current.opt_state.mini_step == 1
    assert as_bytes(state.model_state) != untrained
    before = as_bytes(state.current)
    for _ in range(50):
        state, report = step(GUARD, state, noise)
        assert report.verdict.reason == reason
        assert as_bytes(state.current) == as_bytes(state.accepted) == before
    assert not state.halted
    assert as_bytes(step(GUARD, state, 0.0)[0].current) != before


def test_a_scan_of_100_steps_compiles_once_and_never_touches_the_host():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def hundred(guard, state, noise):
        return jax.lax.scan(partial(train, guard), state, noise)

    noise = np.where(np.arange(100) % 20 == 7, np.nan, 0).astype(np.float32)
    guard, state, noise = jax.device_put((GUARD, start(), noise))
    with jax.transfer_guard("disallow"):
        state, first = hundred(guard, state, noise)
        state, second = hundred(guard, state, noise)
    assert (state.step, state.refusals) == (200, 10)
    assert np.nanmean(second.loss) < np.nanmean(first.loss[:10]) / 2


def test_an_optimiser_may_take_extra_arguments_hold_infinity_and_widen_its_state():
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=5)
    anchors = ModelAnchors(lambda params, x: x @ params, X, Y)
    guard = Guard(optax.chain(optax.sgd(0.25, momentum=0.9), plateau), anchors, check_every=1)
    grads = np.eye(4, 3, dtype=np.float32)
    params = grads.astype(jnp.bfloat16)
    state = jax.jit(lambda: guard.update(guard.init(params), grads, 1.0, value=1.0)[0])()
    assert state.accepted.opt_state[1].best_value == np.inf
    assert state.accepted.params.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.float32(state.accepted.params), 0.75 * grads)
