"""Choosing the next token on the device, with settings and a key for each row.

Each stage is a program of its own, which leaves the rows that do not use it as they are. So a
stage runs only when some row needs it, and no row's settings can change another's token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from cmfjax.errors import InputError

# A top-k up to this size draws from a shortlist, which is far cheaper than the whole vocabulary.
_SHORTLIST = 64
# An infinite temperature would make NaN of a token that is ruled out.
_HOTTEST = 1e30


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k (0 for no limit), then top-p and min-p. Temperature 0 is greedy."""

    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float | None = None
    """Above 1, it comes first and lowers each token of the prompt and of the reply so far."""
    min_p: float = 0.0
    """The least share of the likeliest token's probability."""

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError(f"{self} needs temperature >= 0, top_k >= 0 and top_p in (0, 1]")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"min_p must lie between 0 and 1, not {self.min_p}")
        if self.repetition_penalty is not None and not self.repetition_penalty > 0:
            raise InputError(f"repetition_penalty must be positive, not {self.repetition_penalty}")

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty not in (None, 1)


GREEDY = Sampling(temperature=0.0)


def recommended(generation: Mapping[str, Any]) -> Sampling:
    """From a model's `generation_config.json`. It has no cut that the model does not name."""
    named = {
        field.name: generation[field.name] for field in fields(Sampling) if field.name in generation
    }
    usual = {"temperature": 1.0} if generation.get("do_sample") else {}
    greedy = {"temperature": 0.0} if generation.get("do_sample") is False else {}
    settings: dict[str, Any] = usual | named | greedy
    return Sampling(**settings)


def check_request(new_tokens: int, sampling: Sampling, key: jax.Array | None) -> None:
    if new_tokens < 1:
        raise InputError(f"ask for at least one token, not {new_tokens}")
    if key is None and sampling.temperature > 0:
        raise InputError("sampling needs a key, such as jax.random.key(0)")


@jax.jit
def row_keys(key: jax.Array | None, indices: ArrayLike) -> jax.Array:
    """`fold_in(key, index)` for each index, as two words."""
    folded = jax.vmap(partial(jax.random.fold_in, jax.random.key(0) if key is None else key))
    return jax.random.key_data(folded(indices))[:, :2]


@jax.jit
def penalised(
    logits: jax.Array, penalties: ArrayLike, tokens: jax.Array, counts: jax.Array
) -> jax.Array:
    """`logits` `[B, V]` after each row's penalty on the first `counts` of its `tokens`."""
    used = lax.broadcasted_iota(counts.dtype, tokens.shape, 1) < counts[:, None]
    rows = lax.broadcasted_iota(jnp.int32, tokens.shape, 0)
    seen, penalty = jnp.zeros(logits.shape, bool).at[rows, tokens].max(used), _column(penalties)
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def pick(
    settings: Sequence[Sampling], keys: ArrayLike, positions: ArrayLike, logits: jax.Array
) -> jax.Array:
    """A token for each row of `logits` `[B, V]`. Greedy ties go to the lowest id.

    `settings` has one entry, or one for each row. A draw follows the row's key and its position.
    """
    vocab, tokens = logits.shape[1], _greedy(logits)
    top_k = np.array([min(s.top_k or vocab, vocab) for s in settings], np.float32)
    temperature = np.array([min(s.temperature, _HOTTEST) for s in settings], np.float32)
    top_p = np.array([s.top_p for s in settings], np.float32)
    min_p = np.array([s.min_p for s in settings], np.float32)
    # A temperature that float32 cannot hold is greedy.
    draws = temperature >= np.finfo(np.float32).tiny
    is_short, is_cut = top_k <= _SHORTLIST, (top_k < vocab) | (top_p < 1)
    for short, cut in product((True, False), repeat=2):
        if (rows := draws & (is_short == short) & (is_cut == cut)).any():
            limits = np.where(rows, temperature, 1), top_k, top_p, min_p
            tokens = _draw(short, cut, rows, *limits, keys, positions, logits, tokens)
    return tokens


@jax.jit
def _greedy(logits: jax.Array) -> jax.Array:
    """`argmax`, as two reductions that a CPU vectorises."""
    ids = lax.broadcasted_iota(jnp.float32, logits.shape, 1)
    return jnp.where(logits < logits.max(1, keepdims=True), jnp.inf, ids).min(1).astype(jnp.int32)


@partial(jax.jit, static_argnums=(0, 1))
def _draw(
    short: bool,
    cut: bool,
    rows: jax.Array,
    temperature: jax.Array,
    top_k: jax.Array,
    top_p: jax.Array,
    min_p: jax.Array,
    keys: jax.Array,
    positions: jax.Array,
    logits: jax.Array,
    others: jax.Array,
) -> jax.Array:
    ids = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    if short:
        logits, ids = lax.top_k(logits, min(_SHORTLIST, logits.shape[1]))
    gaps = logits.max(1, keepdims=True) - logits
    scores = -gaps / _column(temperature)
    kept = scores >= jnp.log(_column(min_p))
    if cut:
        within = _nearest(gaps, jnp.ones_like(gaps), _column(top_k))
        shares = jnp.where(within, jnp.exp(scores), 0)
        top = _nearest(gaps, shares, _column(top_p) * shares.sum(1, keepdims=True))
        kept &= within & (top | (_column(top_p) == 1))

    def draw(words: jax.Array, position: jax.Array, scores: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return jax.random.categorical(jax.random.fold_in(key, position), scores)

    drawn = jax.vmap(draw)(keys, positions, jnp.where(kept, scores, -jnp.inf))
    return jnp.where(rows, jnp.take_along_axis(ids, drawn[:, None], 1)[:, 0], others)


def _nearest(gaps: jax.Array, weights: jax.Array, wanted: jax.Array) -> jax.Array:
    """The fewest tokens, from the smallest gap up, that weigh `wanted`. Ties are all kept.

    Floats that are not negative have the order of their bits, so the limit is found bit by bit,
    with no sort.
    """
    bits = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def settle(limit: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        below = jnp.where(bits < (limit | bit), weights, 0).sum(1, keepdims=True)
        return jnp.where(below < wanted, limit | bit, limit), None

    places = jnp.asarray(1 << np.arange(30, -1, -1), jnp.int32)
    return bits <= lax.scan(settle, jnp.zeros_like(bits[:, :1]), places)[0]


def _column(values: ArrayLike) -> jax.Array:
    return jnp.asarray(values, jnp.float32).reshape(-1, 1)
