"""Running layers on several devices. Each runs the one-device forward on its own sequences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import jax

from cmfjax import devices
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.weights import Weights

Places: TypeAlias = tuple[jax.Array, jax.Array | None, jax.Array | None]
"""The `positions`, `mask` and `ends` of `run_layers`."""


def spread_layers(
    run_layers: Callable[..., Any],
    config: ModelConfig,
    weights: Weights,
    hidden: jax.Array,
    places: Places,
    layers: range,
    cache: Sequence[Any] | None,
) -> tuple[jax.Array, tuple[Any, ...]]:
    """Each layer runs as a model of its own, so sharded weights are gathered a layer at a time."""
    caches = []
    for index in layers:
        one_config = config.of_layer(index)
        one_layer = replace(weights, layers=(weights.layers[index],))
        past = None if cache is None else [cache[index]]
        hidden, present = _spread_layer(run_layers, one_config, one_layer, hidden, places, past)
        caches.append(present)
    # While decoding, a sequence stays on its device. Other callers read the result on the host.
    return config.layout.whole(hidden) if cache is None else hidden, tuple(caches)


@partial(jax.jit, static_argnames=("run_layers", "config"))
def _spread_layer(
    run_layers: Callable[..., Any],
    config: ModelConfig,
    weights: Weights,
    hidden: jax.Array,
    places: Places,
    cache: Sequence[Any] | None,
) -> tuple[jax.Array, Any]:
    def on_device(weights: Weights, own: Any) -> tuple[jax.Array, Any]:
        hidden, positions, mask, ends, cache = own
        alone = replace(config, layout=devices.ONE_DEVICE)
        output = run_layers(alone, weights, hidden, positions, mask, cache=cache, ends=ends)
        return output.hidden, output.cache[0]

    return config.layout.map_rows(on_device, weights, (hidden, *places, cache))
