"""An `nnx.Optimizer` loop under the guard. One batch holds a NaN, and one is blown up."""

import numpy as np
import optax
from flax import nnx

from cmfjax.training import Bounds, guarded  # guard


def draw(rng, count):
    labels = rng.integers(4, size=count, dtype=np.int32)
    return (4 * np.eye(8)[labels] + rng.normal(size=(count, 8))).astype(np.float32), labels


@nnx.jit
def step(model, optimizer, x, y):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def main():
    rng, model = np.random.default_rng(0), nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    tx = guarded(optax.adam(0.05), bounds=Bounds(spike=10))  # guard
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for index in range(60):
        x, y = draw(rng, 32)
        step(model, optimizer, x * {5: np.nan, 8: 1e4}.get(index, 1), y)
    x, y = draw(rng, 512)
    print(f"refusals {tx.metrics(optimizer.opt_state)['guard/refusals']:.0f}")  # guard
    print(f"accuracy {np.mean(model(x).argmax(-1) == y):.3f}")


if __name__ == "__main__":
    main()
