"""Prefill and generation as pure functions of one padded batch, for callers' own programs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cmfjax._numeric.shapes import expect_shape
from cmfjax.errors import InputError
from cmfjax.model.loading import Model
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.forward import Cache, Output, embed, readout, run_layers
from cmfjax.model.nn.stream import hidden_of
from cmfjax.model.nn.weights import Weights
from cmfjax.model.sampling import GREEDY, Sampling, check_request, penalised, pick, row_keys


class Generated(NamedTuple):
    tokens: jax.Array
    """`[B, max_tokens]`, padded with 0. A reply that stops ends with its stop token."""
    lengths: jax.Array


class Padded(NamedTuple):
    """Sequences that start at position 0, so that causal attention never sees their padding."""

    tokens: jax.Array
    lengths: jax.Array

    @classmethod
    def of(
        cls,
        tokens: jax.Array,
        mask: jax.Array,
        before: Sequence[int] = (),
        after: Sequence[int] = (),
    ) -> "Padded":
        """The tokens that `mask` marks, wherever they stand, between `before` and `after`."""

        def around(middle: jax.Array, *sides: Sequence[int]) -> jax.Array:
            left, right = (
                jnp.broadcast_to(jnp.asarray(side, middle.dtype), (middle.shape[0], len(side)))
                for side in sides
            )
            return jnp.concatenate([left, middle, right], 1)

        tokens = around(tokens.astype(jnp.int32), before, after)
        mask = around(mask.astype(bool), [True] * len(before), [True] * len(after))
        order = jnp.argsort(~mask, axis=1, stable=True)
        packed = jnp.take_along_axis(jnp.where(mask, tokens, 0), order, 1)
        return cls(packed, mask.sum(1, dtype=jnp.int32))


class _Decoding(NamedTuple):
    cache: tuple[Cache, ...]
    sequences: Padded
    finished: jax.Array


def check_padded(config: ModelConfig, tokens: ArrayLike, mask: ArrayLike, added: int) -> None:
    """`added` tokens of frame and reply must fit too. Ids are checked unless they are traced."""
    expect_shape("tokens", tokens, (None, None), meaning="a row of ids for each prompt")
    expect_shape("mask", mask, jnp.shape(tokens), meaning="true at each real token")
    if not jnp.issubdtype(jnp.result_type(tokens), jnp.integer):
        raise InputError(f"tokens must be integers, not {jnp.result_type(tokens)}")
    if jnp.issubdtype(jnp.result_type(mask), jnp.floating):
        raise InputError("the mask must be booleans or integers, true at each real token")
    if jnp.shape(tokens)[1] + added > config.max_positions:
        raise InputError(
            f"rows of {jnp.shape(tokens)[1]} tokens and {added} more pass the model's limit of "
            f"{config.max_positions}; shorten them or ask for fewer"
        )
    if not any(isinstance(x, jax.core.Tracer) for x in (tokens, mask)):
        ids = jax.device_get(tokens)[np.asarray(jax.device_get(mask), bool)]
        if (outside := ids[(ids < 0) | (ids >= config.vocab)]).size:
            raise InputError(f"the token {outside[0]} is outside 0 to {config.vocab - 1}")


def run_padded(
    config: ModelConfig,
    weights: Weights,
    batch: Padded,
    layers: range | None = None,
    keep: jax.Array | None = None,
) -> Output:
    positions = jax.lax.broadcasted_iota(jnp.int32, batch.tokens.shape, 1)
    hidden = embed(config, weights, batch.tokens)
    ends = jnp.maximum(batch.lengths - 1, 0)
    output = run_layers(config, weights, hidden, positions, layers=layers, keep=keep, ends=ends)
    return Output(hidden_of(config, output.hidden), output.cache)


def next_logits(
    config: ModelConfig, weights: Weights, batch: Padded
) -> tuple[jax.Array, tuple[Cache, ...]]:
    """The logits `[B, V]` that follow each sequence, and each layer's cache."""
    rows, width = batch.tokens.shape
    last = jnp.arange(rows, dtype=jnp.int32) * width + jnp.maximum(batch.lengths - 1, 0)
    output = run_padded(config, weights, batch, keep=last)
    return readout(config, weights, output.hidden), output.cache


@partial(jax.jit, static_argnames=("config", "max_tokens", "sampling", "stop_ids", "allowed"))
def continue_padded(
    config: ModelConfig,
    weights: Weights,
    batch: Padded,
    max_tokens: int,
    sampling: Sampling,
    key: jax.Array | None,
    stop_ids: tuple[int, ...],
    allowed: Callable[[Padded, jax.Array], jax.Array] | None = None,
) -> Generated:
    """A row of length 0 gets an empty reply, and holds the loop up no further.

    `allowed` takes the unfinished sequences and their prompts' lengths, and gives a mask `[B, V]`.
    """
    logits, cache = next_logits(config, weights, batch)
    rows = jnp.arange(logits.shape[0])
    keys, stops = row_keys(key, rows), jnp.asarray(stop_ids, jnp.int32)

    def extend(state: _Decoding, logits: jax.Array) -> _Decoding:
        tokens, lengths = state.sequences
        if sampling.penalises:
            logits = penalised(logits, sampling.repetition_penalty, tokens, lengths)
        if allowed:
            going = Padded(tokens, jnp.where(state.finished, 0, lengths))
            logits = jnp.where(allowed(going, batch.lengths), logits, -jnp.inf)
        picked = pick([sampling], keys, lengths, logits)
        grown = jnp.where(state.finished, lengths, lengths + 1)
        ends = (picked[:, None] == stops[None]).any(1) | (grown == batch.lengths + max_tokens)
        extended = Padded(tokens.at[rows, lengths].set(picked, mode="drop"), grown)
        return _Decoding(state.cache, extended, state.finished | ends)

    def step(state: _Decoding) -> _Decoding:
        newest = jnp.maximum(state.sequences.lengths - 1, 0)[:, None]
        hidden = embed(config, weights, jnp.take_along_axis(state.sequences.tokens, newest, 1))
        output = run_layers(config, weights, hidden, newest, cache=state.cache)
        logits = readout(config, weights, output.hidden)[:, 0]
        return extend(state._replace(cache=output.cache), logits)

    longer = partial(jnp.pad, pad_width=((0, 0), (0, 0), (0, max_tokens), (0, 0)))
    pairs = zip(config.kinds, cache, strict=True)
    cache = tuple(jax.tree.map(longer, own) if kind.attends else own for kind, own in pairs)
    roomy = batch._replace(tokens=jnp.pad(batch.tokens, ((0, 0), (0, max_tokens))))
    first = extend(_Decoding(cache, roomy, batch.lengths == 0), logits)
    tokens, ends = jax.lax.while_loop(lambda state: ~state.finished.all(), step, first).sequences
    lengths, steps = ends - batch.lengths, jnp.arange(max_tokens, dtype=jnp.int32)[None]
    replies = jnp.take_along_axis(tokens, batch.lengths[:, None] + steps, 1)
    return Generated(jnp.where(steps < lengths[:, None], replies, 0), lengths)


def generate_padded(
    model: Model,
    tokens: ArrayLike,
    mask: ArrayLike,
    max_tokens: int,
    *,
    sampling: Sampling = GREEDY,
    key: jax.Array | None = None,
) -> Generated:
    """`generate` as a pure function, for `jit`, `vmap` and `jax.export`.

    `tokens` `[B, T]` are whole prompts, padded on either side, and `mask` is true at their real
    tokens. Row `i` draws from `fold_in(key, i)`.
    """
    check_request(max_tokens, sampling, key)
    check_padded(model.config, tokens, mask, max_tokens)
    batch, stops = Padded.of(jnp.asarray(tokens), jnp.asarray(mask)), tuple(model.frame.stop_ids)
    return continue_padded(model.config, model.weights, batch, max_tokens, sampling, key, stops)
