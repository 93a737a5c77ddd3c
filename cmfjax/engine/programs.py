"""The jitted functions of a step. Prompts and decoding differ only in the shape of their `Step`.

The unit is a layer, so a model of any depth compiles in a moment, and on a CPU runs faster than
as one program. Every function donates the state that it writes to.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.devices import ONE_DEVICE
from cmfjax.engine.adapters import Adapter, with_slots
from cmfjax.engine.scheduler import ON_DEVICE
from cmfjax.engine.state import Pool
from cmfjax.engine.step import Step
from cmfjax.kernels.paged import paged_attention
from cmfjax.model.linear.dense import Linear
from cmfjax.model.nn.attention import Heads
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.forward import begin_layer, finish_layer, readout
from cmfjax.model.nn.kinds import LayerKind
from cmfjax.model.nn.recurrent import Memory, Signals, mix_next
from cmfjax.model.nn.stream import begin_stream
from cmfjax.model.nn.weights import Layer, Weights
from cmfjax.trace import taps

MOST_LOGPROBS = 20


class Flow(NamedTuple):
    """A step on its way through the layers."""

    step: Step
    rotations: dict[bool, tuple[jax.Array, jax.Array]]
    """RoPE's tables, by whether a layer has a window."""


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def begin(
    config: ModelConfig, embedding: Linear, held: jax.Array, step: Step
) -> tuple[jax.Array, Flow, jax.Array]:
    """The tokens' embeddings, what every layer reads, and `State.tokens` with this step's."""
    earlier = held.reshape(-1).at[step.places].get(mode="clip")
    tokens = jnp.where(step.tokens == ON_DEVICE, earlier, step.tokens)
    ropes = {kind.window is not None: config.rope_of(kind) for kind in config.kinds}
    flow = Flow(step, {key: rope.tables(step.walk.positions) for key, rope in ropes.items()})
    hidden = begin_stream(config, embedding, tokens)
    layout = config.layout
    return *layout.by_rows((hidden, flow)), layout.whole(_with_tokens(held, step.places, tokens))


@cache
def layer_program() -> Callable[..., tuple[jax.Array, Pool]]:
    """`run_layer`, jitted. For a CPU, XLA would drop the slots' barriers before it fuses."""
    on_cpu = jax.devices()[0].platform == "cpu"
    options = {"xla_disable_hlo_passes": "cse_barrier_expander"} if on_cpu else None
    return jax.jit(run_layer, static_argnums=(0, 1), donate_argnums=4, compiler_options=options)


def run_layer(
    config: ModelConfig,
    kind: LayerKind,
    layer: Layer,
    adapters: tuple[Adapter, ...],
    pool: Any,
    hidden: jax.Array,
    flow: Flow,
    index: int,
) -> tuple[jax.Array, Pool]:
    """On a mesh each device runs its own groups, and holds a copy of every page."""
    layout, config = config.layout, replace(config, layout=ONE_DEVICE)
    tap = partial(taps.tap, layer=index)

    def before(shared: Any, own: tuple[jax.Array, Flow]) -> Any:
        hidden, (step, rotations) = own
        weights = with_slots(shared[0], shared[1], step.slots)
        rotation = rotations[kind.window is not None] if kind.rotates else None
        return begin_layer(config, kind, weights, hidden, rotation, tap)

    def after(shared: Any, own: tuple[jax.Array, Any, Step]) -> jax.Array:
        (layer, adapters, pool), (hidden, mixed, step) = shared, own
        if isinstance(heads := mixed, Heads):
            how = {"softcap": config.attention_softcap, "window": kind.window}
            mixed = paged_attention(
                heads.q, pool.keys, pool.values, step.walk, scale=config.attention_scale, **how
            )
            mixed = heads.gated(mixed)
        weights = with_slots(layer, adapters, step.slots)
        return finish_layer(config, weights, hidden, mixed, None, index)

    with config.applied():
        parts, longer = layout.map_rows(before, (layer, adapters), (hidden, flow))
        if isinstance(parts, Heads):
            pool = pool.written(*layout.whole((flow.step.places, parts.k, parts.v)))
        else:
            pool, parts = _remember(config, layer, pool, *layout.whole((parts, flow.step)))
        pool, own = layout.whole(pool), (hidden if longer is None else longer, parts, flow.step)
        return layout.map_rows(after, (layer, adapters, pool), own), pool


def _remember(
    config: ModelConfig, layer: Any, pool: Memory, signals: Signals, step: Step
) -> tuple[Memory, jax.Array]:
    """Decoding rows all go at once. A prompt step's tokens go one after another."""
    groups, length = step.seats.shape
    turns = (1, groups) if length == 1 else (groups * length, 1)

    def advance(pool: Memory, token: Any) -> tuple[Memory, jax.Array]:
        own, seats, positions = token

        def read(held: jax.Array) -> jax.Array:
            begins = (positions == 0).reshape(-1, *[1] * (held.ndim - 1))
            return jnp.where(begins, 0, held.at[seats].get(mode="clip"))

        def write(held: jax.Array, new: jax.Array) -> jax.Array:
            return held.at[seats].set(new, mode="drop", unique_indices=True)

        mixed, memory = mix_next(config, layer.attention, own, jax.tree.map(read, pool))
        return jax.tree.map(write, pool, memory), mixed

    tokens = signals, step.seats, step.walk.positions
    in_turns = jax.tree.map(lambda x: x.reshape(*turns, *x.shape[2:]), tokens)
    pool, mixed = lax.scan(advance, pool, in_turns)
    return pool, mixed.reshape(signals.gate.shape)


@partial(jax.jit, static_argnums=0)
def row_logits(config: ModelConfig, weights: Weights, hidden: jax.Array) -> jax.Array:
    return readout(config, weights, hidden[:, 0])


@jax.jit
def seen_tokens(held: jax.Array, step: Step) -> tuple[jax.Array, jax.Array]:
    """Each decoding row's tokens so far, and how many they are."""
    return held[step.walk.pages].reshape(len(step.tokens), -1), step.walk.positions[:, 0] + 1


@jax.jit
def restrict(logits: jax.Array, allowed: jax.Array) -> jax.Array:
    return jnp.where(allowed, logits, -jnp.inf)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def keep_picked(config: ModelConfig, held: jax.Array, step: Step, picked: jax.Array) -> jax.Array:
    return config.layout.whole(_with_tokens(held, step.next_places[:, 0], picked))


@jax.jit
def log_odds(logits: jax.Array, picked: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The picked token and then the likeliest ones: their ids and log-probabilities."""
    ids = jnp.hstack([picked[:, None], lax.top_k(logits, min(MOST_LOGPROBS, logits.shape[1]))[1]])
    return ids, jnp.take_along_axis(jax.nn.log_softmax(logits), ids, 1)


@partial(jax.jit, static_argnums=0)
def prompt_odds(
    config: ModelConfig, weights: Weights, hidden: jax.Array, following: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`log_odds` of the tokens that follow those of one group."""
    return log_odds(readout(config, weights, hidden), following)


def _with_tokens(held: jax.Array, places: jax.Array, tokens: jax.Array) -> jax.Array:
    flat = held.reshape(-1).at[places].set(tokens, mode="drop", unique_indices=True)
    return flat.reshape(held.shape)
