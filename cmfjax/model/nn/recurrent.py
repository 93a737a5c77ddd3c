"""Layers that keep a memory of fixed size: a short convolution, and the gated delta rule.

Each comes in two forms. `mix_next` takes one token at a time, so its bits do not depend on how a
text was cut into steps. `mix_whole` takes whole rows under a mask, and is the one to differentiate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.model.nn.config import DeltaConfig, ModelConfig
from cmfjax.model.nn.kinds import DELTA, LayerKind
from cmfjax.model.nn.triangular import solve_unit_lower
from cmfjax.model.nn.weights import Convolution, Delta

_LENGTH_EPS = 1e-6


class Signals(NamedTuple):
    """What a layer makes of each token alone."""

    channels: jax.Array
    gate: jax.Array
    log_decay: jax.Array | None = None
    rate: jax.Array | None = None


class Memory(NamedTuple):
    recent: jax.Array
    """`[B, taps - 1, channels]`, the oldest first."""
    matrix: jax.Array | None
    """`[B, heads, key_dim, value_dim]`: the value that each key recalls."""

    @classmethod
    def empty(cls, config: ModelConfig, kind: LayerKind, count: int) -> "Memory":
        if kind.mixer != DELTA or (delta := config.delta) is None:
            return cls(jnp.zeros((count, config.taps - 1, config.hidden), jnp.float32), None)
        recent = jnp.zeros((count, config.taps - 1, sum(delta.widths)), jnp.float32)
        matrix = jnp.zeros((count, delta.heads, delta.key_dim, delta.value_dim), jnp.float32)
        return cls(recent, matrix)


def signals_of(config: ModelConfig, weights: Convolution | Delta, x: jax.Array) -> Signals:
    if isinstance(weights, Convolution):
        before, after, values = jnp.split(weights.into(x, config.precision), 3, -1)
        return Signals(before * values, after)
    matrices = (weights.qkv, weights.gate, weights.decay, weights.rate)
    channels, gate, decay, rate = (matrix(x, config.precision) for matrix in matrices)
    speed = jnp.exp(weights.log_decay_scale)[None, None]
    log_decay = -speed * jax.nn.softplus(decay + weights.decay_bias[None, None])
    return Signals(channels, gate, log_decay, jax.nn.sigmoid(rate))


def mix_next(
    config: ModelConfig, weights: Convolution | Delta, token: Signals, memory: Memory
) -> tuple[jax.Array, Memory]:
    """For signals `[B, ...]` of one token in each sequence."""
    window = jnp.concatenate([memory.recent, token.channels[:, None]], 1)
    convolved = _convolve(weights, jnp.unstack(window, axis=1))
    if isinstance(weights, Convolution):
        return token.gate * convolved, Memory(window[:, 1:], None)
    assert config.delta and memory.matrix is not None
    assert token.log_decay is not None and token.rate is not None
    q, k, v = _heads(config.delta, convolved)
    faded = memory.matrix * jnp.exp(token.log_decay)[..., None, None]
    change = token.rate[..., None] * (v - (k[..., None] * faded).sum(-2))
    matrix = faded + k[..., None] * change[..., None, :]
    recalled = (q[..., None] * matrix).sum(-2)
    return _gated(config, weights, recalled, token.gate), Memory(window[:, 1:], matrix)


def mix_whole(
    config: ModelConfig,
    weights: Convolution | Delta,
    signals: Signals,
    positions: jax.Array,
    mask: jax.Array,
    ends: jax.Array | None,
) -> tuple[jax.Array, Memory | None]:
    """A token's history is what `mask` shows it, in the order of `positions`.

    With `ends` `[B]`, it also gives each row's memory after the token at that index.
    """
    order = jnp.argsort(positions, axis=1, stable=True)
    back = jnp.argsort(order, axis=1)
    signals = jax.tree.map(lambda x: _taken(x, order), signals)
    earlier = jnp.tril(_taken(_taken(mask, order).mT, order).mT, -1)
    previous = jnp.where(earlier, lax.broadcasted_iota(jnp.int32, earlier.shape, 2), -1).max(2)
    window = [signals.channels]
    for _ in range(config.taps - 1):
        window.insert(0, jnp.where(previous[..., None] < 0, 0, _taken(window[0], previous)))
    convolved, last = _convolve(weights, window), None if ends is None else _taken(back, ends)
    if isinstance(weights, Convolution):
        mixed, matrix = signals.gate * convolved, None
    else:
        assert config.delta
        recalled, matrix = _delta_rule(*_heads(config.delta, convolved), signals, earlier, last)
        mixed = _gated(config, weights, recalled, signals.gate)
    if last is None:
        return _taken(mixed, back), None
    return _taken(mixed, back), Memory(
        jnp.stack([_taken(x, last) for x in window], 1)[:, 1:], matrix
    )


def _delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    signals: Signals,
    earlier: jax.Array,
    last: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """Each token's change to the memory depends on those before it: a triangular system."""
    assert signals.log_decay is not None and signals.rate is not None
    q, k, v, rate = (x.swapaxes(1, 2) for x in (q, k, v, signals.rate[..., None]))
    seen = (earlier | jnp.eye(earlier.shape[1], dtype=bool)[None])[:, None]
    # Summed for each pair, since the difference of two running sums would lose its digits.
    steps = jnp.where(seen, signals.log_decay.mT[:, :, None], 0)
    after = jnp.concatenate([steps[..., 1:], jnp.zeros_like(steps[..., :1])], -1)
    left = jnp.where(seen, jnp.exp(lax.cumsum(after, 3, reverse=True)), 0)
    overlaps = rate * left * _product(k, k.mT)
    changes = solve_unit_lower(overlaps, rate * v)
    recalled = _product(left * _product(q, k.mT), changes).swapaxes(1, 2)
    if last is None:
        return recalled, None
    return recalled, _product(k.mT, _taken(left.swapaxes(1, 2), last)[..., None] * changes)


def _convolve(weights: Convolution | Delta, window: list | tuple) -> jax.Array:
    taps = (jnp.broadcast_to(tap, window[0].shape) for tap in weights.taps[:, 0].T)
    return sum(tap * x for tap, x in zip(taps, window, strict=True))  # type: ignore[return-value]


def _heads(delta: DeltaConfig, convolved: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Queries, keys and values `[..., heads, width]`."""
    keys, lead = delta.widths[0], convolved.shape[:-1]
    q, k, v = jnp.split(jax.nn.silu(convolved), [keys, 2 * keys], -1)

    def unit(x: jax.Array) -> jax.Array:
        x = x.reshape(*lead, delta.key_heads, delta.key_dim)
        x *= lax.rsqrt((x * x).sum(-1, keepdims=True) + _LENGTH_EPS)
        return jnp.repeat(x, delta.heads // delta.key_heads, -2)

    return unit(q) * delta.key_dim**-0.5, unit(k), v.reshape(*lead, delta.heads, delta.value_dim)


def _gated(config: ModelConfig, weights: Delta, recalled: jax.Array, gate: jax.Array) -> jax.Array:
    """Unlike the model's other norms, this one's weight has no offset."""
    scale = lax.rsqrt((recalled * recalled).mean(-1, keepdims=True) + config.norm_eps)
    normed = recalled * scale * jnp.broadcast_to(weights.norm, recalled.shape)
    return normed.reshape(gate.shape) * jax.nn.silu(gate)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


def _taken(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Of each row of `x`, the tokens at that row of `indices`."""
    return jax.vmap(lambda row, own: row[own])(x, indices)
