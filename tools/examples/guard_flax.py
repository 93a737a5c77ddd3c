"""Guard an ordinary Flax NNX classifier, with batch statistics and dropout, in its own loop.

One batch has NaN in it and one has its labels shuffled and its loss blown up. Both are refused.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from cmfjax.training import Bounds, Guard, ModelAnchors

CLASSES, WIDTH, STEPS = 4, 16, 60


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.inner, self.norm = nnx.Linear(WIDTH, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(32, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.inner(x)))))


def draw(rng, count):
    labels = rng.integers(CLASSES, size=count, dtype=np.int32)
    return (4 * np.eye(WIDTH)[labels] + rng.normal(size=(count, WIDTH))).astype(np.float32), labels


def main():
    rng = np.random.default_rng(0)
    graph, params, rest = nnx.split(Classifier(nnx.Rngs(0)), nnx.Param, ...)

    def predict(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        model.eval()
        return model(x)

    def loss_fn(params, rest, x, y, weight):
        model = nnx.merge(graph, params, rest, copy=True)
        loss = weight * optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()
        return loss, nnx.split(model, nnx.Param, ...)[2]

    anchors = ModelAnchors(predict, *draw(rng, 64))
    guard = Guard(optax.adam(1e-2), anchors, Bounds(spike=10), check_every=4)
    state = jax.jit(guard.init)(params, rest)

    @jax.jit(donate_argnames="state")
    def step(state, x, y, weight, last):
        differentiate = jax.value_and_grad(loss_fn, has_aux=True)
        (loss, rest), grads = differentiate(state.params, state.model_state, x, y, weight)
        return guard.update(state, grads, loss, check=last, model_state=rest)

    for index in range(STEPS):
        (x, y), weight = draw(rng, 32), 1.0
        if index == 10:
            x[0, 0] = np.nan
        if index == 20:
            y, weight = rng.permutation(y), 1000.0
        state, report = step(state, x, y, weight, index == STEPS - 1)
        if report.verdict.reason:
            print(f"step {index} refused: {guard.explain(state)}")

    x, y = draw(rng, 512)
    logits = jax.jit(predict)(state.accepted.params, state.accepted.model_state, x)
    print(f"accuracy {jnp.mean(logits.argmax(-1) == y):.3f}")


if __name__ == "__main__":
    main()
