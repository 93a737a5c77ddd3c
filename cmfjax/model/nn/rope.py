"""Rotary position embeddings, half-split: dimension i pairs with i + head_dim / 2."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._io.files import Json
from cmfjax.errors import FormatError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0

    def tables(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Cosines and sines `[B, T, 1, head_dim / 2]` for `positions` `[B, T]`."""
        frequencies = jnp.asarray(self.frequencies, jnp.float32).reshape(1, 1, 1, -1)
        angles = positions.astype(jnp.float32)[..., None, None] * frequencies
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Dimensions beyond those that the tables cover pass unchanged."""
    if (width := 2 * cos.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :width], cos, sin), x[..., width:]], axis=-1)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def plain_rope(base: float, head_dim: int) -> Rope:
    if base <= 1:
        raise FormatError(f"a RoPE base must exceed 1, not {base}")
    return Rope(tuple((float(base) ** -(np.arange(0, head_dim, 2) / head_dim)).tolist()))


def rotated_width(arch: Json) -> int:
    share = arch.get("partial_rotary_factor", 1)
    if not 0 < share <= 1 or (width := int(arch["head_dim"] * share)) % 2 or not width:
        raise FormatError(f"partial_rotary_factor {share} must leave an even part of each head")
    return width


def global_rope(arch: Json) -> Rope:
    """The rotation of full-attention layers, with the file's scaling applied."""
    base, head_dim = (
        arch.get("rope_theta", 10000.0),
        arch.get("global_head_dim") or rotated_width(arch),
    )
    frequencies = np.array(plain_rope(base, head_dim).frequencies)
    # Unlike with `partial_rotary_factor`, the pairs and the frequencies stay the whole head's.
    frequencies[int((arch.get("global_partial_rotary_factor") or 1) * head_dim // 2) :] = 0
    amplitude = 1.0
    if yarn := arch.get("yarn"):
        frequencies *= _yarn_multipliers(yarn, base, head_dim)
        amplitude = float(yarn.get("attention_factor", 1.0))
    if factors := arch.get("rope_freq_factors"):
        if len(factors) != len(frequencies) or min(factors) <= 0:
            raise FormatError(f"rope_freq_factors needs {len(frequencies)} positive numbers")
        frequencies /= factors
    return Rope(tuple(frequencies.tolist()), amplitude)


def _yarn_multipliers(yarn: Json, base: float, head_dim: int) -> np.ndarray:
    """Fast dimensions keep their frequency, slow ones are divided, and a ramp joins the two."""
    fast, slow = yarn.get("beta_fast", 32.0), yarn.get("beta_slow", 1.0)
    original = yarn["original_max_position_embeddings"]
    if min(fast, slow, original, yarn["factor"]) <= 0:
        raise FormatError("every YaRN setting must be positive")

    def dimension_turning(turns: float) -> float:
        return head_dim * math.log(original / (2 * math.pi * turns)) / (2 * math.log(base))

    low = max(math.floor(dimension_turning(fast)), 0)
    high = min(math.ceil(dimension_turning(slow)), head_dim - 1)
    ramp = np.clip((np.arange(head_dim // 2) - low) / (high - low or 0.001), 0, 1)
    return 1 - ramp + ramp / yarn["factor"]


def llama3_factors(scaling: Json, base: float, head_dim: int) -> list[float]:
    """Llama 3's scaling, as the divisor of each frequency."""
    turns = np.array(plain_rope(base, head_dim).frequencies) / (2 * math.pi)
    turns *= scaling["original_max_position_embeddings"]
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (kept + (1 - kept) / scaling["factor"])).tolist()
