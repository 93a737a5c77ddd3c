"""A model's weights as plain pytrees. What a layer has decides what the forward does."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import jax

from cmfjax._numeric.pytrees import pytree
from cmfjax.model.linear.dense import Linear
from cmfjax.model.nn.resonance import Resonance


@pytree
class Ffn:
    gate: Linear
    up: Linear
    down: Linear


@pytree
class Moe:
    router: Linear | Resonance
    experts: Ffn
    """Every leaf has a leading expert axis."""
    shared: Ffn | None
    shared_gate: Linear | None
    admitted: jax.Array | None = None
    """Which experts a task mask lets the router choose. The others keep their softmax share."""


@pytree
class Attention:
    q: Linear
    k: Linear | None
    """None if the layer borrows its keys and values."""
    v: Linear | None
    out: Linear
    qkv_bias: jax.Array | None
    q_norm: jax.Array | None
    k_norm: jax.Array | None


@pytree
class Convolution:
    into: Linear
    out: Linear
    taps: jax.Array
    """`[channels, 1, taps]`, the oldest token's first."""


@pytree
class Delta:
    qkv: Linear
    gate: Linear
    decay: Linear
    rate: Linear
    out: Linear
    taps: jax.Array
    decay_bias: jax.Array
    log_decay_scale: jax.Array
    norm: jax.Array


Mixer: TypeAlias = Attention | Convolution | Delta


@pytree
class TokenBranch:
    """A third branch, which reminds a layer of the token itself."""

    table: Linear
    from_embedding: Linear
    gate: Linear
    out: Linear
    embedding_norm: jax.Array
    out_norm: jax.Array


@pytree
class Layer:
    attention_norm: jax.Array | None
    attention: Mixer
    attention_out_norm: jax.Array | None
    ffn_norm: jax.Array | None
    ffn: Ffn | Moe
    ffn_out_norm: jax.Array | None
    token: TokenBranch | None = None
    scale: jax.Array | None = None
    """Of the layer's whole output."""


@pytree
class Weights:
    embedding: Linear
    layers: tuple[Layer, ...]
    final_norm: jax.Array
    head: Linear | None
    """None when the embedding is also the output projection."""

    def with_ffns(self, overlay: Mapping[int, Ffn | Moe]) -> "Weights":
        """These weights with some layers' FFNs replaced. All other arrays are shared."""
        layers = (
            replace(layer, ffn=overlay[index]) if index in overlay else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))
