"""The guard as an optax transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from cmfjax.errors import InputError
from cmfjax.training import Bounds, Guard, ModelAnchors, Reason, guarded, output_distance
from tests.support.strictness import strict_dtypes  # noqa: F401

START = np.float32([1, -0.0, 3])
ONES = np.ones(3, np.float32)


def as_bytes(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@partial(jax.jit, static_argnums=0)
def step(tx, carry, grads, **extra):
    updates, state = tx.update(grads, carry[1], carry[0], **extra)
    return optax.apply_updates(carry[0], updates), state


def start(tx, params=START):
    return params, jax.jit(tx.init)(params)


def moved_by(limit, **options):
    return {"moved": output_distance(lambda params, _: params, None, limit=limit, **options)}


# Adam itself fails under strict promotion.
RMSPROP = optax.rmsprop(0.1, momentum=0.9)
PLAIN = guarded(RMSPROP, bounds=Bounds(spike=10))


def test_a_healthy_run_is_the_optimisers_own():
    ours, theirs = start(PLAIN), start(RMSPROP)
    for grads in np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32):
        with jax.debug_nans():
            ours = step(PLAIN, ours, grads)
        theirs = step(RMSPROP, theirs, grads)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6)
    assert PLAIN.metrics(ours[1])["guard/refusals"] == 0
    # One copy of the moments, and none of the parameters.
    assert sum(np.shape(leaf) == (3,) for leaf in jax.tree.leaves(ours[1])) == 2


@pytest.mark.parametrize(
    ("bad", "reason"),
    [(np.nan, 1), (np.inf, 1), (1e30, 1), (1e3, Reason.OUTSIDE_BOUNDS)],
)
def test_a_refused_step_changes_no_bit(bad, reason):
    before = step(PLAIN, start(PLAIN), np.float32([1, 0, 1]))
    before = START, before[1]
    after = step(PLAIN, before, bad * ONES)
    assert as_bytes(after[0]) == as_bytes(START)
    assert as_bytes(after[1].guard.current) == as_bytes(before[1].guard.current)
    logged = {name: float(x) for name, x in PLAIN.metrics(after[1], "").items()}
    assert logged.pop("spike") == pytest.approx(1224.7 if reason == 2 else np.nan, 1, nan_ok=True)
    assert logged == {
        "refused": 1, "reason": reason, "checked": 1, "halted": 0, "scale": 1, "refusals": 1,
    }  # fmt: skip


def test_a_lasting_rise_of_the_gradient_gets_through_and_lasting_nan_halts():
    carry = step(PLAIN, start(PLAIN), ONES)
    for _ in range(6):
        carry = step(PLAIN, carry, 30 * ONES)
    assert (carry[1].guard.refusals, PLAIN.report(carry).halted) == (2, False)
    with pytest.warns(match="refused"):
        for _ in range(100):
            carry = step(PLAIN, carry, np.nan * ONES)
    after = step(PLAIN, carry, ONES)
    report = PLAIN.report(after)
    assert (report.halted, report.verdict.reason) == (True, Reason.NON_FINITE_MEASUREMENT)
    assert as_bytes(after[0]) == as_bytes(carry[0])


def test_nan_from_the_optimiser_or_the_loss_is_dropped_even_without_params():
    tx = guarded(optax.rmsprop(0.1, eps=0))
    update, (_, state) = jax.jit(tx.update), start(tx)
    assert not update(0 * ONES, state)[0].any()
    assert not update(ONES, state, value=np.nan)[0].any()
    assert update(ONES, state, value=1.0)[0].all()


def test_in_a_chain_it_gives_the_parameters_and_verdicts_of_guard():
    anchors, sgd = (
        ModelAnchors(lambda w, x: x @ w, np.eye(3, dtype="f4"), np.arange(3)),
        optax.sgd(1.0),
    )
    inner, guard = guarded(sgd, anchors), Guard(sgd, anchors)
    tx, params = optax.chain(optax.identity(), inner), np.eye(3, dtype=np.float32)
    carry, state, reasons = start(tx, params), jax.jit(guard.init)(params), []
    for size in (0.25, 2, 0.25):
        carry = step(tx, carry, size * params)
        state, report = jax.jit(Guard.update)(guard, state, size * params, 0.0)
        assert as_bytes(carry[0]) == as_bytes(state.params)
        reasons.append((inner.report(carry).verdict.reason, report.verdict.reason))
    assert reasons == [(0, 0), (2, 2), (0, 0)]
    assert inner.explain(carry) == guard.explain(state)
    with pytest.raises(InputError, match="state, params"):
        inner.update(params, carry[1][1])


def test_a_rollback_over_several_steps_is_exact_in_the_moments_and_rounded_in_the_parameters():
    tx = guarded(optax.sgd(1.0, momentum=0.9), measurements=moved_by(0.5), check_every=2)
    first = start(tx)
    halfway = step(tx, first, 0.3 * ONES)
    params, state = step(tx, halfway, 0.3 * ONES)
    assert (halfway[0] != START).all()
    np.testing.assert_allclose(params, START, atol=2**-23)
    assert as_bytes(state.guard.current) == as_bytes(first[1].guard.current)
    assert tx.explain(state) == "the measurement 'moved' was 0.87, and the bound is 0.5"


def test_refresh_and_flax_serialisation():
    tx = guarded(optax.sgd(1.0), measurements=moved_by(0.5, against="start"))
    params, state = step(tx, start(tx), 0.4 * ONES)
    state = serialization.from_bytes(start(tx)[1], serialization.to_bytes(state))
    assert tx.report(step(tx, (params, state), 0.4 * ONES)).verdict.reason
    fresh = jax.jit(tx.refresh)(state, params)
    assert not tx.report(step(tx, (params, fresh), 0.4 * ONES)).verdict.reason


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    static, x = eqx.filter(model, eqx.is_array, inverse=True), np.ones(2, np.float32)
    near = output_distance(lambda params, x: eqx.combine(params, static)(x), x, limit=0.5)
    tx = guarded(optax.sgd(0.01), measurements={"output": near})

    @eqx.filter_jit
    def train(tx, model, state, gain):
        grads = eqx.filter_grad(lambda model: gain * model(x)[0])(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    state = jax.jit(tx.init)(eqx.filter(model, eqx.is_array))
    outputs = [train(tx, model, state, jnp.float32(gain))[0](x) for gain in (1, 1000)]
    assert outputs[0] < model(x) == outputs[1]


def test_nnx_with_a_measurement_and_a_refresh():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, x = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0)), ONES[None]
    graph = nnx.graphdef(model)
    near = output_distance(lambda p, x: nnx.merge(graph, p)(x), x, limit=0.5, against="start")
    tx = guarded(optax.sgd(0.1, momentum=0), measurements={"output": near}, check_every=2)
    optimizer, first = nnx.Optimizer(model, tx, wrt=nnx.Param), model(x)

    @nnx.jit
    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model), check=True)

    train(model, optimizer), train(model, optimizer)
    assert tx.explain(optimizer.opt_state).startswith("the measurement 'output' was 0.6")
    optimizer.opt_state = tx.refresh(optimizer.opt_state, nnx.state(model, nnx.Param))
    train(model, optimizer), train(model, optimizer)
    np.testing.assert_allclose(model(x), first - 0.3 - 0.15 - 0.15 * 2**0.5, rtol=1e-5)


def test_by_default_a_rare_large_gradient_is_taken_as_by_guard():
    sgd = optax.sgd(1.0)
    tx, guard = guarded(sgd), Guard(sgd)
    carry, state = start(tx), guard.init(START)
    for grads in (1e-3 * ONES, 1e3 * ONES):
        carry, (state, _) = step(tx, carry, grads), guard.update(state, grads, 0.0)
    assert (
        as_bytes(carry[0]) == as_bytes(state.params) == as_bytes(START - 1e-3 * ONES - 1e3 * ONES)
    )
