"""A Flax `TrainState` loop on a regression task, with and without the guard.

Batch 60 has corrupt targets, and plain SGD takes a step that ruins the model.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from cmfjax.training import guarded, held_out_loss  # guard

MODEL = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(1)])
STEPS, BAD_STEP = 62, 60


def draw(rng, count):
    x = rng.normal(size=(count, 3)).astype(np.float32)
    return x, x @ np.float32([[1], [-1], [0.5]])


def squared_error(params, batch):
    return jnp.mean((MODEL.apply(params, batch[0]) - batch[1]) ** 2)


@jax.jit
def step(state, batch):
    return state.apply_gradients(grads=jax.grad(squared_error)(state.params, batch))


def train(guard):
    rng = np.random.default_rng(0)
    held_out, tx = draw(rng, 64), optax.sgd(0.05, momentum=0.5)
    if guard:
        loss = held_out_loss(squared_error, held_out, rise=0.1)  # guard
        tx = guarded(tx, measurements={"held_out": loss})  # guard
    params = jax.jit(MODEL.init)(jax.random.key(0), held_out[0])
    state = TrainState.create(apply_fn=MODEL.apply, params=params, tx=tx)
    for index in range(STEPS):
        x, y = draw(rng, 32)
        state = step(state, (x, y + 3 * (index == BAD_STEP)))
    return state, float(jax.jit(squared_error)(state.params, draw(rng, 512)))


def main():
    print(f"unguarded error {train(guard=False)[1]:.3f}")
    state, error = train(guard=True)
    print(f"guarded error {error:.3f}")
    print(state.tx.explain(state))


if __name__ == "__main__":
    main()
