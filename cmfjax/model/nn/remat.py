"""Running layers so that a backward pass holds the activations of one at a time."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import jax
import jax.numpy as jnp

from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.weights import Layer, Weights


def rematerialised(
    run: Callable[[ModelConfig, Weights, jax.Array], jax.Array],
    config: ModelConfig,
    weights: Weights,
    hidden: jax.Array,
    layers: range,
) -> jax.Array:
    """`run` gets each layer as a model of its own.

    Like layers share a loop. Unrolled, XLA on a CPU recomputes many at once, and saves nothing.
    """

    def kind(index: int) -> tuple[ModelConfig, object]:
        leaves, structure = jax.tree.flatten(weights.layers[index])
        return config.of_layer(index), (structure, [*map(jax.typeof, leaves)])

    for (own, _), alike in groupby(layers, kind):

        def step(x: jax.Array, layer: Layer, own: ModelConfig = own) -> tuple[jax.Array, None]:
            return run(own, replace(weights, layers=(layer,)), x), None

        stacked = jax.tree.map(lambda *x: jnp.stack(x), *(weights.layers[i] for i in alike))
        hidden = jax.lax.scan(jax.checkpoint(step), hidden, stacked)[0]
    return hidden
