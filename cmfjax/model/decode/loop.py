"""The decoding loop, which runs on the device."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cmfjax.model.decode.sampling import Sampling, penalised, pick
from cmfjax.model.nn.attention import KeysValues
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.forward import embed, readout, run_layers
from cmfjax.model.nn.weights import Weights
from cmfjax.pytrees import pytree


@pytree
class DecodeState:
    """A batch of sequences, each with a newest token that was picked but not yet run."""

    cache: tuple[KeysValues, ...]
    tokens: jax.Array
    """`[B, capacity]`: the prompt, and then the picked tokens."""
    newest: jax.Array
    """`[B]`: the position of the newest token."""
    logits: jax.Array
    """`[B, V]`: what the newest token was picked from."""
    finished: jax.Array
    keys: jax.Array


def _pick_all(
    sampling: Sampling, keys: jax.Array, at: jax.Array, logits: jax.Array, tokens: jax.Array
) -> jax.Array:
    if sampling.penalises:
        logits = jax.vmap(partial(penalised, sampling))(logits, tokens, at)
    return jax.vmap(partial(pick, sampling))(jax.vmap(jax.random.fold_in)(keys, at), logits)


@jax.jit
def row_keys(key: jax.Array | None, indices: jax.Array) -> jax.Array:
    return jax.vmap(partial(jax.random.fold_in, jax.random.key(0) if key is None else key))(indices)


@partial(jax.jit, static_argnames="sampling")
def _first_tokens(
    sampling: Sampling,
    prompts: jax.Array,
    keys: jax.Array,
    lengths: jax.Array,
    logits: jax.Array,
    stop_ids: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    first = _pick_all(sampling, keys, lengths, logits, prompts)
    at_end = jnp.arange(prompts.shape[1], dtype=lengths.dtype)[None] == lengths[:, None]
    tokens = jnp.where(at_end, first[:, None], prompts)
    return tokens, (lengths == 0) | (first[:, None] == stop_ids[None]).any(1)


def begin(
    sampling: Sampling,
    cache: tuple[KeysValues, ...],
    lengths: jax.Array,
    logits: jax.Array,
    keys: jax.Array,
    stop_ids: jax.Array,
    prompts: jax.Array,
) -> DecodeState:
    """Pick each sequence's first token from its prefill. Rows of length 0 are padding."""
    known = jnp.pad(prompts, ((0, 0), (0, cache[0][0].shape[2] - prompts.shape[1])))
    tokens, finished = _first_tokens(
        sampling, known.astype(jnp.int32), keys, lengths, logits, stop_ids
    )
    return DecodeState(cache, tokens, lengths, logits, finished, keys)


@jax.jit
def _newest(tokens: jax.Array, newest: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.take_along_axis(tokens, newest[:, None], 1), newest[:, None]


@partial(jax.jit, static_argnames="sampling")
def _append(
    sampling: Sampling, state: DecodeState, logits: jax.Array, stop_ids: jax.Array
) -> DecodeState:
    logits, rows = logits[:, 0], jnp.arange(logits.shape[0])
    picked = _pick_all(sampling, state.keys, state.newest + 1, logits, state.tokens)
    return replace(
        state,
        tokens=state.tokens.at[rows, state.newest + 1].set(picked, mode="drop"),
        newest=jnp.where(state.finished, state.newest, state.newest + 1),
        logits=logits,
        finished=state.finished | (picked[:, None] == stop_ids[None]).any(1),
    )


def _step(
    config: ModelConfig,
    sampling: Sampling,
    weights: Weights,
    state: DecodeState,
    stop_ids: jax.Array,
) -> DecodeState:
    tokens, positions = _newest(state.tokens, state.newest)
    hidden = embed(config, weights, tokens)
    output = run_layers(config, weights, hidden, positions, cache=state.cache)
    logits = readout(config, weights, output.hidden)
    return replace(
        _append(sampling, replace(state, cache=()), logits, stop_ids), cache=output.cache
    )


@partial(jax.jit, static_argnames=("config", "sampling"), donate_argnames="state")
def decode(
    config: ModelConfig,
    sampling: Sampling,
    weights: Weights,
    state: DecodeState,
    steps: jax.Array | int,
    stop_ids: jax.Array,
) -> DecodeState:
    """Add up to `steps` tokens to every unfinished sequence. `state` is consumed."""

    def step(carry: tuple[jax.Array, DecodeState]) -> tuple[jax.Array, DecodeState]:
        stepped = _step(config, sampling, weights, carry[1], stop_ids)
        # Splitting needs the number of rows, which `jax.export` may leave open.
        return carry[0] + 1, config.layout.by_rows(stepped) if config.layout.count > 1 else stepped

    def unfinished(carry: tuple[jax.Array, DecodeState]) -> jax.Array:
        return (carry[0] < steps) & ~carry[1].finished.all()

    return lax.while_loop(unfinished, step, (jnp.int32(0), state))[1]


def decode_streamed(
    config: ModelConfig,
    sampling: Sampling,
    weights: Weights,
    state: DecodeState,
    steps: int,
    stop_ids: jax.Array,
) -> DecodeState:
    """`decode` for one sequence on a CPU, on the weights from `for_one_token`.

    The layers share one small program. As one loop, streamed weights take twenty times as long to
    compile, and XLA widens them ahead of the loop, which undoes their purpose.
    """
    for _ in range(steps):
        if np.asarray(state.finished).all():
            break
        state = _step(config, sampling, weights, state, stop_ids)
    return state
