"""The forward pass of every supported family, as pure functions.

The unit of compilation is half a layer. Called eagerly, a model of any depth compiles once per
input shape, and runs of different depth share those programs. An outer `jit` inlines them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._numeric.pytrees import pytree
from cmfjax.devices import ONE_DEVICE
from cmfjax.errors import InputError
from cmfjax.model.linear.dense import Linear
from cmfjax.model.nn.attention import KeysValues, Scope, attend, make_scope
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.elementwise import rms_norm, softcap
from cmfjax.model.nn.ffn import gated_ffn, mixture
from cmfjax.model.nn.on_mesh import spread_layers
from cmfjax.model.nn.remat import rematerialised
from cmfjax.model.nn.segments import positions_and_mask
from cmfjax.model.nn.weights import Attention, Layer, Moe, Weights
from cmfjax.trace import taps

Tokens: TypeAlias = Sequence[int]
_BLOCK = 128


@pytree
class Output:
    hidden: jax.Array
    cache: tuple[KeysValues, ...]


@partial(jax.jit, static_argnames="config")
def _attention_half(
    config: ModelConfig,
    norm: jax.Array | None,
    weights: Attention,
    x: jax.Array,
    scope: Scope,
    cache: KeysValues | None,
    index: int,
) -> tuple[jax.Array, KeysValues]:
    tap = partial(taps.tap, layer=index)
    normed = tap("attn_norm", rms_norm(config, norm, x))
    with config.applied():
        return attend(config, weights, normed, scope, cache, tap)


@partial(jax.jit, static_argnames="config")
def finish_layer(
    config: ModelConfig,
    layer: Layer,
    x: jax.Array,
    mixed: jax.Array,
    keep: jax.Array | None,
    index: int,
) -> jax.Array:
    """All that follows attention's `mixed` values, token by token."""
    tap = partial(taps.tap, layer=index)
    if keep is not None:
        x, mixed = (values.reshape(-1, values.shape[-1])[keep] for values in (x, mixed))
    with config.applied():
        attended = tap("attn_out", layer.attention.out(mixed, config.precision))
        x = tap("post_attn_residual", _add(config, x, layer.attention_out_norm, attended))
        normed = tap("ffn_norm", rms_norm(config, layer.ffn_norm, x))
        if isinstance(layer.ffn, Moe):
            update = tap("moe_ffn_out", mixture(config, layer.ffn, normed, tap))
        else:
            update = tap("ffn_out", gated_ffn(config, layer.ffn, normed, tap))
    return tap("post_ffn_residual", _add(config, x, layer.ffn_out_norm, update))


def _add(config: ModelConfig, x: jax.Array, norm: jax.Array | None, branch: jax.Array) -> jax.Array:
    normed = rms_norm(config, norm, branch)
    return x + (normed if config.residual_scale == 1 else normed * config.residual_scale)


def run_layers(
    config: ModelConfig,
    weights: Weights,
    hidden: jax.Array,
    positions: jax.Array,
    mask: jax.Array | None = None,
    *,
    layers: range | None = None,
    cache: Sequence[KeysValues] | None = None,
    keep: jax.Array | None = None,
    block: int | None = None,
) -> Output:
    """Run some or all layers over `hidden` `[B, T, H]`.

    Args:
        positions: `[B, T]`, for RoPE and sliding windows. With a cache, also the slots written.
        mask: `[B, T, keys]`, true where a token may attend. By default, causal by position.
        cache: Each layer's earlier keys and values. Without it the `T` tokens are the keys.
        keep: Indices `[n]` into the `B * T` tokens. The last layer then finishes only these, and
            the output is `[n, H]`.
        block: As in `Scope`.
    """
    chex.assert_shape(hidden, (*positions.shape, config.hidden))
    capacity = None if cache is None else cache[0][0].shape[2]
    if mask is not None:
        chex.assert_shape(mask, (*positions.shape, capacity or positions.shape[1]))
    layers = range(config.layers) if layers is None else layers
    if config.layout.count > 1:
        places = (positions, mask)
        hidden, spread = spread_layers(run_layers, config, weights, hidden, places, layers, cache)
        return Output(hidden if keep is None else hidden.reshape(-1, config.hidden)[keep], spread)
    scopes = {
        window: replace(make_scope(config, window, positions, mask, capacity), block=block)
        for window in dict.fromkeys(config.windows)
    }
    caches = []
    for index in layers:
        past = None if cache is None else cache[index]
        layer, scope = weights.layers[index], scopes[config.windows[index]]
        if index in config.unrotated:
            scope = replace(scope, rotation=None)
        mixed, present = _attention_half(
            config, layer.attention_norm, layer.attention, hidden, scope, past, index
        )
        kept = keep if index == layers[-1] else None
        hidden = finish_layer(config, layer, hidden, mixed, kept, index)
        caches.append(present)
    return Output(hidden, tuple(caches))


@partial(jax.jit, static_argnames="config")
def _embed(config: ModelConfig, embedding: Linear, tokens: jax.Array) -> jax.Array:
    return taps.tap("embedding", embedding.rows(tokens) * config.embedding_scale, layer=0)


def embed(config: ModelConfig, weights: Weights, tokens: jax.Array) -> jax.Array:
    return _embed(config, weights.embedding, tokens)


@partial(jax.jit, static_argnames="config")
def _readout(config: ModelConfig, norm: jax.Array, head: Linear, hidden: jax.Array) -> jax.Array:
    if config.layout.count > 1:
        flat, alone = hidden.reshape(-1, config.hidden), replace(config, layout=ONE_DEVICE)
        logits = config.layout.map_rows(
            lambda both, own: _readout(alone, *both, own), (norm, head), flat
        )
        return logits.reshape(*hidden.shape[:-1], -1)
    with config.applied():
        logits = head(taps.tap("final_norm", rms_norm(config, norm, hidden)), config.precision)
    return taps.tap("lm_head", softcap(logits * config.logit_scale, config.logit_softcap))


def readout(config: ModelConfig, weights: Weights, hidden: jax.Array) -> jax.Array:
    """Logits `[..., V]` from the last layer's output `[..., H]`. Pass only the positions needed."""
    head = weights.embedding if weights.head is None else weights.head
    return _readout(config, weights.final_norm, head, hidden)


def hidden_states(
    config: ModelConfig,
    weights: Weights,
    tokens: jax.Array,
    positions: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    segment_ids: jax.Array | None = None,
    remat: bool = False,
    layers: range | None = None,
    keep: jax.Array | None = None,
) -> jax.Array:
    """The last layer's output `[B, T, H]`, before the final norm, which `readout` applies.

    Args:
        tokens: Ids `[B, T]`, which are checked unless traced; or the states `[B, T, H]` that
            enter `layers`.
        positions: `[B, T]`. By default they count from 0 in each sequence.
        mask: `[B, T, T]`, true where a token may attend. By default, to its sequence up to itself.
        segment_ids: `[B, T]`. A new sequence starts where they change. With neither these nor a
            mask, one starts wherever `positions` do not rise.
        remat: Keep only each layer's input for the backward pass, and compute the rest again.
        layers: Which to run.
        keep: Indices `[n]` into the `B * T` tokens, for an output of `[n, H]`.
    """
    layers = range(config.layers) if layers is None else layers
    if not {*layers} <= {*range(config.layers)}:
        raise InputError(f"this model has {config.layers} layers, so it cannot run {layers}")
    if jnp.ndim(tokens) == 3 and jnp.issubdtype(tokens.dtype, jnp.floating):
        hidden = tokens
    else:
        chex.assert_rank(tokens, 2)
        _check_tokens(config, tokens)
        hidden = embed(config, weights, tokens)
    given = None if mask is None else _as_boolean(mask)
    positions, mask = positions_and_mask(hidden.shape[:2], positions, given, segment_ids)
    if not (remat and layers):
        return run_layers(config, weights, hidden, positions, mask, layers=layers, keep=keep).hidden
    block = _BLOCK if given is None and jax.default_backend() == "cpu" else None

    def run(config: ModelConfig, weights: Weights, hidden: jax.Array) -> jax.Array:
        return run_layers(config, weights, hidden, positions, mask, block=block).hidden

    hidden = rematerialised(run, config, weights, hidden, layers)
    return hidden if keep is None else hidden.reshape(-1, config.hidden)[keep]


def forward(
    config: ModelConfig,
    weights: Weights,
    tokens: jax.Array,
    positions: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    segment_ids: jax.Array | None = None,
    remat: bool = False,
) -> jax.Array:
    """Logits `[B, T, V]`: the `readout` of `hidden_states`. For `jit`, `vmap` and `grad`."""
    chex.assert_rank(tokens, 2)
    hidden = hidden_states(
        config, weights, tokens, positions, mask, segment_ids=segment_ids, remat=remat
    )
    return readout(config, weights, hidden)


def check_prompts(config: ModelConfig, prompts: Sequence[Tokens], new_tokens: int = 0) -> None:
    for index, prompt in enumerate(prompts):
        if not len(prompt) or min(prompt) < 0 or max(prompt) >= config.vocab:
            raise InputError(f"prompt {index + 1} is empty or has a token outside the vocabulary")
        if len(prompt) + new_tokens > config.max_positions:
            raise InputError(
                f"prompt {index + 1} has {len(prompt)} tokens and asks for {new_tokens} more, but "
                f"the model's limit is {config.max_positions}; shorten it or ask for fewer"
            )


def _check_tokens(config: ModelConfig, tokens: jax.Array) -> None:
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise InputError(f"tokens must be integers, not {tokens.dtype}")
    if isinstance(tokens, jax.core.Tracer):
        return
    ids = np.asarray(tokens)
    if (outside := ids[(ids < 0) | (ids >= config.vocab)]).size:
        raise InputError(
            f"the token {outside[0]} is outside the vocabulary, 0 to {config.vocab - 1}; "
            "pad with a real token, and keep -100 for labels"
        )


def _as_boolean(mask: jax.Array) -> jax.Array:
    """Zeros and ones mean what they say. An additive mask means the opposite: 0 may attend."""
    if mask.dtype == bool:
        return mask
    if isinstance(mask, jax.core.Tracer):
        plain = jnp.issubdtype(mask.dtype, jnp.integer)
    else:
        values = np.asarray(mask)
        plain = bool(values.any() and ((values == 0) | (values == 1)).all())
    if not plain:
        raise InputError(
            f"the mask must be boolean, true where a token may attend, but it is {mask.dtype}; "
            "for an additive mask, pass `mask == 0`"
        )
    return mask.astype(bool)
