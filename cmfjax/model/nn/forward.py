"""The forward pass of every supported family, as pure functions.

The unit of compilation is half a layer. Called eagerly, a model of any depth compiles once per
input shape, and runs of different depth share those programs. An outer `jit` inlines them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._numeric.pytrees import pytree
from cmfjax.devices import ONE_DEVICE
from cmfjax.errors import InputError
from cmfjax.model.linear.dense import Linear
from cmfjax.model.nn.attention import (
    Heads,
    KeysValues,
    Rotation,
    Scope,
    attend,
    make_scope,
    project,
)
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.elementwise import rms_norm, softcap
from cmfjax.model.nn.ffn import gated_ffn, mixture, token_branch
from cmfjax.model.nn.kinds import LayerKind
from cmfjax.model.nn.on_mesh import spread_layers
from cmfjax.model.nn.recurrent import Memory, Signals, mix_next, mix_whole, signals_of
from cmfjax.model.nn.remat import rematerialised
from cmfjax.model.nn.segments import positions_and_mask
from cmfjax.model.nn.stream import begin_stream, hidden_of, lend, token_of, with_hidden
from cmfjax.model.nn.weights import Attention, Layer, Moe, Weights
from cmfjax.trace import taps

Tokens: TypeAlias = Sequence[int]
Cache: TypeAlias = KeysValues | Memory | None
_BLOCK = 128


@pytree
class Output:
    hidden: jax.Array
    """The stream, of which `hidden_of` gives the hidden state."""
    cache: tuple[Cache, ...]


def begin_layer(
    config: ModelConfig,
    kind: LayerKind,
    layer: Layer,
    stream: jax.Array,
    rotation: Rotation | None,
    tap: taps.Tap,
) -> tuple[Heads | Signals, jax.Array | None]:
    """All that comes before tokens meet; and the stream, if the layer has added to it."""
    x = tap("attn_norm", rms_norm(config, layer.attention_norm, hidden_of(config, stream)))
    if not isinstance(layer.attention, Attention):
        return signals_of(config, layer.attention, x), None
    heads = project(config, kind, layer.attention, x, stream, rotation, tap)
    return heads, None if kind.lends is None else lend(kind, stream, heads.k, heads.v)


@partial(jax.jit, static_argnames=("config", "kind"))
def _mixing_half(
    config: ModelConfig,
    kind: LayerKind,
    layer: Layer,
    stream: jax.Array,
    scope: Scope,
    cache: Any,
    index: int,
) -> tuple[jax.Array, Cache, jax.Array | None]:
    tap, weights = partial(taps.tap, layer=index), layer.attention
    with config.applied():
        parts, longer = begin_layer(config, kind, layer, stream, scope.rotation, tap)
        if isinstance(parts, Heads):
            return *attend(config, parts, scope, cache, tap), longer
    assert not isinstance(weights, Attention)
    if cache is None:
        mixed, memory = mix_whole(config, weights, parts, scope.positions, scope.mask, scope.ends)
    else:
        token = jax.tree.map(partial(jnp.squeeze, axis=1), parts)
        mixed, memory = mix_next(config, weights, token, cache)
    return tap("attention", mixed.reshape(parts.gate.shape)), memory, None


@partial(jax.jit, static_argnames="config")
def finish_layer(
    config: ModelConfig,
    layer: Layer,
    stream: jax.Array,
    mixed: jax.Array,
    keep: jax.Array | None,
    index: int,
) -> jax.Array:
    """All that follows the `mixed` values, token by token."""
    tap = partial(taps.tap, layer=index)
    if keep is not None:
        stream, mixed = (values.reshape(-1, values.shape[-1])[keep] for values in (stream, mixed))
    with config.applied():
        attended = tap("attn_out", layer.attention.out(mixed, config.precision))
        x = _add(config, hidden_of(config, stream), layer.attention_out_norm, attended)
        x = tap("post_attn_residual", x)
        normed = tap("ffn_norm", rms_norm(config, layer.ffn_norm, x))
        if isinstance(layer.ffn, Moe):
            update = tap("moe_ffn_out", mixture(config, layer.ffn, normed, tap))
        else:
            update = tap("ffn_out", gated_ffn(config, layer.ffn, normed, tap))
        x = _add(config, x, layer.ffn_out_norm, update)
        if layer.token is not None:
            x += token_branch(config, layer.token, x, *token_of(config, stream))
    x = x if layer.scale is None else x * layer.scale[0]
    return with_hidden(stream, tap("post_ffn_residual", x))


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
    cache: Sequence[Cache] | None = None,
    keep: jax.Array | None = None,
    block: int | None = None,
    ends: jax.Array | None = None,
) -> Output:
    """Run some or all layers over the stream `hidden` `[B, T, config.stream]`.

    Args:
        positions: `[B, T]`, for RoPE and sliding windows. With a cache, also the slots written.
        mask: `[B, T, keys]`, true where a token may attend. By default, causal by position.
        cache: Each layer's keys and values, or memory. Without it the `T` tokens are the keys.
        keep: Indices `[n]` into the `B * T` tokens. The last layer then finishes only these, and
            the output is `[n, H]`.
        block: As in `Scope`, like `ends`.
    """
    chex.assert_shape(hidden, (*positions.shape, config.stream))
    held = (own for own in cache or () if own is not None and not isinstance(own, Memory))
    capacity = next((keys.shape[2] for keys, _ in held), None)
    if mask is not None:
        chex.assert_shape(mask, (*positions.shape, capacity or positions.shape[1]))
    layers = range(config.layers) if layers is None else layers
    if config.layout.count > 1:
        places = (positions, mask, ends)
        hidden, spread = spread_layers(run_layers, config, weights, hidden, places, layers, cache)
        return Output(hidden if keep is None else hidden.reshape(-1, config.stream)[keep], spread)
    scopes = {
        window: make_scope(config, window, positions, mask, capacity)
        for window in dict.fromkeys(config.windows)
    }
    caches = []
    for index in layers:
        past = None if cache is None else cache[index]
        layer, kind = weights.layers[index], config.kinds[index]
        scope = replace(scopes[kind.window], block=block, ends=None if kind.attends else ends)
        scope = scope if kind.rotates else replace(scope, rotation=None)
        # Without the FFN, a skill that replaces it shares this program with the backbone.
        first_half = replace(layer, ffn=None)  # type: ignore[arg-type]
        mixed, present, longer = _mixing_half(config, kind, first_half, hidden, scope, past, index)
        kept = keep if index == layers[-1] else None
        stream = hidden if longer is None else longer
        hidden = finish_layer(config, layer, stream, mixed, kept, index)
        caches.append(present)
    return Output(hidden, tuple(caches))


@partial(jax.jit, static_argnames="config")
def _embed(config: ModelConfig, embedding: Linear, tokens: jax.Array) -> jax.Array:
    stream = begin_stream(config, embedding, tokens)
    return with_hidden(stream, taps.tap("embedding", hidden_of(config, stream), layer=0))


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
    return _readout(config, weights.final_norm, head, hidden_of(config, hidden))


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
        tokens: Ids `[B, T]`, which are checked unless traced; or what the layers before `layers`
            gave. For Gemma 4 that is wider than H.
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
    finish = partial(hidden_of, config) if layers.stop == config.layers else lambda stream: stream
    if not (remat and layers):
        output = run_layers(config, weights, hidden, positions, mask, layers=layers, keep=keep)
        return finish(output.hidden)
    block = _BLOCK if given is None and jax.default_backend() == "cpu" else None

    def run(config: ModelConfig, weights: Weights, hidden: jax.Array) -> jax.Array:
        return run_layers(config, weights, hidden, positions, mask, block=block).hidden

    hidden = rematerialised(run, config, weights, hidden, layers)
    return finish(hidden if keep is None else hidden.reshape(-1, config.stream)[keep])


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
