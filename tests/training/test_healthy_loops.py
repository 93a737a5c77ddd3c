"""With its defaults the guard changes no healthy run, and it is loud about any other."""

import subprocess
import sys
import warnings
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState
from optax.tree_utils import tree_get, tree_map_params, tree_set

from cmfjax.errors import FormatError
from cmfjax.training import (
    GuardWarning,
    Measurement,
    ModelAnchors,
    guarded,
    held_out_loss,
    restore_checkpoint,
    save_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("error::cmfjax.training.GuardWarning")
KEY, ZEROS = jax.random.key(0), np.zeros(4, np.float32)
X = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
Y = X @ np.float32([10, -10, 5, 20])


def train(tx, loss, params, steps, key=KEY):
    def step(carry, key):
        updates, state = tx.update(jax.grad(loss)(carry[0], key), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), jax.random.split(key, steps))[0]


def regression(w, key):
    rows = jax.random.randint(key, (8,), 0, 64)
    return jnp.square(jnp.asarray(X)[rows] @ w - jnp.asarray(Y)[rows]).mean()


def lock(logits, key):
    """Only one code of 216 pays."""
    guess, log_p = jax.random.categorical(key, logits), jax.nn.log_softmax(logits)
    paid = (guess == jnp.array([2, 0, 5])).all()
    return -paid.astype(float) * log_p[jnp.arange(3), guess].sum()


def masked(logits, _):
    return -jax.nn.log_softmax(logits)[0]


def accumulated(tx):
    return optax.MultiSteps(tx, 4)


ADAM, WARM = optax.adam(0.1), optax.adam(optax.warmup_cosine_decay_schedule(0, 0.5, 100, 400))
LOOPS = {
    "sparse rewards": (ADAM, guarded(ADAM), lock, np.zeros((3, 6), np.float32)),
    "warm-up": (WARM, guarded(WARM), regression, ZEROS),
    "around accumulation": (accumulated(ADAM), guarded(accumulated(ADAM)), regression, ZEROS),
    "inside accumulation": (accumulated(ADAM), accumulated(guarded(ADAM)), regression, ZEROS),
    "a masked logit": (ADAM, guarded(ADAM), masked, np.float32([0, 0, -np.inf])),
}


@pytest.mark.parametrize("name", LOOPS)
def test_each_of_several_seeds_ends_where_it_does_unguarded(name):
    *both, loss, start = LOOPS[name]
    keys = jax.random.split(KEY, 4)
    bare, ours = (jax.vmap(partial(train, tx, loss, start, 1500))(keys)[0] for tx in both)
    assert (np.asarray(bare)[..., 0] != 0).all()
    np.testing.assert_allclose(ours, bare, rtol=1e-3, atol=1e-3)


def test_loss_scaling_finds_its_scale_at_the_full_rate():
    def loss(w):
        return jnp.square((X.astype("f2") @ w.astype("f2")).astype("f4") - Y).mean()

    def run(tx):
        def step(carry, _):
            w, state, scaler = carry
            scaler, finite, _, grads = scaler.value_and_grad(loss)(w)
            updates, state = tx.update(grads, state, w)
            return (optax.apply_updates(w, updates), state, scaler), finite

        start = jnp.zeros(4), tx.init(ZEROS), DynamicScale()
        (w, *_), finite = jax.lax.scan(step, start, length=60)
        assert (~finite).sum() > 5
        return w

    np.testing.assert_allclose(run(guarded(ADAM)), run(optax.apply_if_finite(ADAM, 99)), 1e-4)


def test_runs_on_devices_of_their_own():
    subprocess.run([sys.executable, "-m", "tests.support.mapped_runs"], check=True)


def heard(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = jax.block_until_ready(run())
    return result, [str(w.message) for w in caught if w.category is GuardWarning]


def test_lasting_nan_warns_then_halts_and_names_the_run():
    def run(tx, factor):
        return train(tx, lambda w, key: factor * regression(w, key), ZEROS, 120)

    tx, factors = guarded(ADAM), jnp.array([1, jnp.nan])
    (w, state), said = heard(lambda: jax.jit(jax.vmap(partial(run, tx)))(factors))
    assert w[0].all() and not w[1].any()
    assert tx.metrics(state)["guard/halted"].tolist() == [0, 1]
    assert [text.split()[7] for text in said] == ["16", "32", "64", "100"]
    assert all("run 1" in text and "MultiSteps" in text for text in said) and "HALTED" in said[-1]
    quiet = partial(run, guarded(ADAM, warn=False))
    assert heard(lambda: quiet(jnp.nan))[1] == []
    assert jax.export.export(jax.jit(lambda x: quiet(x)[0]))(1.0).serialize()


def test_a_canary_that_halts_a_run_is_heard_once():
    tx = guarded(optax.sgd(1.0), measurements={"size": Measurement(lambda w: abs(w).max(), 0, 0.1)})
    (w, _), [said] = heard(lambda: train(tx, regression, ZEROS, 40))
    assert not w.any() and "5 of 5 steps, and has HALTED" in said


def test_a_moment_that_overflows_from_a_finite_gradient_is_dropped():
    tx, params = guarded(ADAM), {"w": jnp.ones((2, 2))}
    _, state = tx.update({"w": jnp.full((2, 2), 1e30)}, tx.init(params), params)
    assert tx.report(state).verdict.reason == 1 and not tree_get(state, "nu")["w"].any()


PARAMS = {"w": jnp.eye(3)}
RATED = optax.inject_hyperparams(optax.adam)(learning_rate=0.5)
NEAR = {"near": held_out_loss(lambda p, x: abs(p["w"] - x).max(), np.eye(3), rise=0.3)}
ANCHORS = ModelAnchors(lambda p, x: x @ p["w"], jnp.eye(3), jnp.arange(3))


@pytest.mark.parametrize("check_every", [1, 2])
def test_optax_reads_sets_and_maps_the_state(check_every):
    tx = guarded(RATED, ANCHORS, measurements=NEAR, check_every=check_every)
    state = tree_map_params(tx, lambda x, like: x + like, tx.init(PARAMS), PARAMS)
    chex.assert_trees_all_equal(tree_get(state, "mu"), PARAMS)
    assert tree_get(state, "learning_rate") == 0.5
    specs = tree_map_params(tx, lambda _: 1, state, transform_non_params=lambda _: 0)
    assert sum(jax.tree.leaves(specs)) == (2 if check_every == 1 else 5)

    state = tree_set(tx.init(PARAMS), learning_rate=jnp.float32(2))
    _, state = jax.jit(partial(tx.update, check=True))(PARAMS, state, PARAMS)
    assert tx.report(state).verdict.reason and tree_get(state, "learning_rate") == 2
    stored = serialization.to_bytes(state)
    chex.assert_trees_all_equal(serialization.from_bytes(tx.init(PARAMS), stored), state)


def test_a_checkpoint_and_a_fresh_train_state_restore_into_each_other(tmp_path):
    fresh = TrainState.create(apply_fn=None, params=PARAMS, tx=guarded(ADAM))
    trained = jax.jit(lambda state: state.apply_gradients(grads=PARAMS))(fresh)
    for name, saved, like in (("a", trained, fresh), ("b", fresh, trained)):
        save_checkpoint(tmp_path / name, saved)
        chex.assert_trees_all_equal(restore_checkpoint(tmp_path / name, like), saved)
    with pytest.raises(FormatError, match="no step"):
        restore_checkpoint(tmp_path / "a", fresh.replace(step=0.0))
