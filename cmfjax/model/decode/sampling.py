"""Choosing the next token."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cmfjax.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k (0 for no limit), then top-p. Temperature 0 is greedy."""

    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 0.9
    repetition_penalty: float | None = None
    """Above 1, it comes first and lowers each token of the prompt and of the reply so far."""

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError(f"{self} needs temperature >= 0, top_k >= 0 and top_p in (0, 1]")
        if self.repetition_penalty is not None and not self.repetition_penalty > 0:
            raise InputError(f"repetition_penalty must be positive, not {self.repetition_penalty}")

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty not in (None, 1)


GREEDY = Sampling(temperature=0.0)


def check_request(new_tokens: int, sampling: Sampling, key: jax.Array | None) -> None:
    if new_tokens < 1:
        raise InputError(f"ask for at least one token, not {new_tokens}")
    if key is None and sampling.temperature > 0:
        raise InputError("sampling needs a key, such as jax.random.key(0)")


def penalised(
    sampling: Sampling, logits: jax.Array, tokens: jax.Array, count: jax.Array
) -> jax.Array:
    """`logits` `[V]` after the repetition penalty on the first `count` of `tokens`."""
    penalty, used = (
        sampling.repetition_penalty or 1,
        jnp.arange(tokens.shape[0], dtype=count.dtype) < count,
    )
    seen = jnp.zeros(len(logits), bool).at[tokens].max(used)
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def pick(sampling: Sampling, key: jax.Array, logits: jax.Array) -> jax.Array:
    """One token from `logits` `[V]`. Greedy ties go to the lowest id."""
    if sampling.temperature == 0:
        return jnp.argmax(logits).astype(jnp.int32)
    best, tokens = jax.lax.top_k(logits, min(sampling.top_k or len(logits), len(logits)))
    best /= sampling.temperature
    shares = jax.nn.softmax(best)
    inside = jnp.cumsum(shares) - shares < sampling.top_p
    return tokens[jax.random.categorical(key, jnp.where(inside, best, -jnp.inf))]
