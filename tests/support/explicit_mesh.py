"""The guard, its checkpoints and bf16 products on explicit mesh axes. Needs two devices."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import AxisType
from jax.tree_util import Partial

from cmfjax.model.linear.dense import Dense
from cmfjax.model.settings import BF16
from cmfjax.training import (
    Anchors,
    Guard,
    ModelAnchors,
    guarded,
    output_distance,
    restore_checkpoint,
    save_checkpoint,
)


def apply(w, x):
    return x @ w


def check_bf16_gradients():
    def loss(w, x):
        return (Dense(w)(x, BF16) ** 2).sum()

    w, x = np.random.default_rng(0).integers(-2, 3, (2, 4, 4)).astype(np.float32)
    rows = jax.device_put(x, jax.P("model"))
    by_hand = jax.shard_map(jax.grad(loss), in_specs=(jax.P(), jax.P("model")), out_specs=jax.P())
    for gradient in (jax.grad(loss), by_hand):
        np.testing.assert_array_equal(jax.jit(gradient)(w, rows), 2 * x.T @ x @ w)


def main(folder):
    jax.set_mesh(jax.make_mesh((2, 1), ("model", "data"), (AxisType.Explicit,) * 2))
    check_bf16_gradients()
    eye = np.eye(4, dtype=np.float32)
    params = jax.device_put(eye, jax.P(None, "model"))
    inputs, labels = jax.device_put((eye, np.arange(4)), jax.P("data"))
    split = Anchors(Partial(lambda x, w: x @ w, inputs), lambda logits: logits, labels)
    near = {"near": output_distance(apply, inputs, limit=9)}
    for anchors in (ModelAnchors(apply, inputs, labels), split):
        guard = Guard(optax.sgd(1.0, momentum=0), anchors, check_every=1, measurements=near)
        state = jax.jit(Guard.init)(guard, params)
        for size in (0.5, 2.0):
            state, _ = jax.jit(Guard.update)(guard, state, size * params, 0.0)
        assert state.refusals == 1 and "retention" in guard.explain(state)
        assert state.params.sharding == params.sharding
        np.testing.assert_array_equal(state.params, eye / 2)

    tx = guarded(optax.adam(0.1))
    assert (
        jax.jit(tx.update)(params, jax.jit(tx.init)(params), params)[0].sharding == params.sharding
    )
    save_checkpoint(folder / "c", state)
    for like in (state, jax.eval_shape(lambda state: state, state)):
        restored = restore_checkpoint(folder / "c", like)
        assert restored.params.sharding == params.sharding
        np.testing.assert_array_equal(restored.params, eye / 2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
