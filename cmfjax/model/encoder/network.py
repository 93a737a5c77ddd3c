"""The encoder as a pure function, from token ids to one vector for each text."""

import math
from dataclasses import field, replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._numeric.integers import ceil_div
from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.cmf.encoder import DISTANCE_BUCKETS
from cmfjax.model.linear.dense import Dense, Linear
from cmfjax.model.linear.low_rank import LowRank

_FARTHEST = 128


@pytree
class Norm:
    weight: jax.Array
    bias: jax.Array

    def __call__(self, x: jax.Array, eps: float) -> jax.Array:
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps)
        return scaled * self.weight[None] + self.bias[None]


@pytree
class Block:
    matrices: dict[str, Linear]
    biases: dict[str, jax.Array]
    attention_norm: Norm
    ffn_norm: Norm


@pytree
class Encoder:
    """A pytree, whose leaves are the weights."""

    words: jax.Array
    positions: jax.Array
    norm: Norm
    blocks: tuple[Block, ...]
    distances: jax.Array | None
    """`[buckets, heads]`: what MPNet adds to attention, by how far apart two tokens are."""
    heads: int = field(metadata=STATIC)
    eps: float = field(metadata=STATIC)
    pool: str = field(metadata=STATIC)
    marks: tuple[int, int] = field(metadata=STATIC)
    """The ids that open and close each window."""
    precision: str = field(default="highest", metadata=STATIC)

    @property
    def room(self) -> int:
        """The tokens of a text that one window holds."""
        return len(self.positions) - 2


Factors = tuple[dict[str, dict[str, jax.Array]], ...]
"""For each block and each of its matrices: `a` `[in, rank]` and `b` `[rank, out]`."""


def adapted(encoder: Encoder, factors: Factors) -> Encoder:
    """With `a @ b` added to each matrix. No weight is copied or changed."""

    def tuned(block: Block, own: dict[str, dict[str, jax.Array]]) -> Block:
        matrices: dict[str, Linear] = {
            name: LowRank(matrix, Dense(own[name]["a"]), Dense(own[name]["b"]), jnp.float32(1))
            for name, matrix in block.matrices.items()
        }
        return replace(block, matrices=matrices)

    return replace(encoder, blocks=tuple(map(tuned, encoder.blocks, factors)))


def embed(encoder: Encoder, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    """φ `[B, 2 * D]` of texts of any length, given as `tokens` `[B, T]` padded on the right.

    A text is cut into windows. φ is the weighted sums of their meaning and of their wording, side
    by side and equally long, at unit length.
    """
    chex.assert_rank([tokens, lengths], [2, 1])
    rows, width = tokens.shape[0], min(tokens.shape[1], encoder.room)
    count = ceil_div(tokens.shape[1], width)
    windows = jnp.pad(tokens, ((0, 0), (0, count * width - tokens.shape[1])))
    places = jnp.arange(count, dtype=lengths.dtype)[None]
    sizes = jnp.clip(lengths[:, None] - width * places, 0, width)
    vectors = embed_windows(encoder, windows.reshape(-1, width), sizes.reshape(-1))
    weights = window_weights(sizes.astype(jnp.float32), places.astype(jnp.float32))
    sums = (vectors.reshape(rows, count, *vectors.shape[1:]) * weights[..., None, None]).sum(1)
    return unit(sums).reshape(rows, 2 * sums.shape[-1]) * 0.5**0.5


def meaning(phi: np.ndarray) -> np.ndarray:
    """The half of φ that is the encoder's own sentence vector, at unit length."""
    return phi[:, : phi.shape[1] // 2] * np.float32(2**0.5)


def window_weights(sizes: chex.Array, places: chex.Array) -> chex.Array:
    """A text says what it is about early on, so later windows count for less."""
    return sizes / (1 + places)


def unit(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-30)


def embed_windows(encoder: Encoder, tokens: chex.Array, lengths: chex.Array) -> jax.Array:
    """`[B, 2, D]`: unit vectors of each row's meaning, and of its wording.

    The wording is the mean of what the first layer is given. It keeps the small words that say what
    is asked, which names drown in the meaning. Outside `jit`, one compiled block serves each layer.
    """
    tables = encoder.words, encoder.positions, encoder.norm, encoder.distances
    first, real, bias = _begin(*tables, tokens, lengths, encoder.marks, encoder.eps)
    x = first
    for block in encoder.blocks:
        x = _block(block, x, bias, encoder.heads, encoder.eps, encoder.precision)
    return _pool(x, first, real, encoder.pool)


@partial(jax.jit, static_argnames=("marks", "eps"))
def _begin(
    words: jax.Array,
    positions: jax.Array,
    norm: Norm,
    distances: jax.Array | None,
    tokens: jax.Array,
    lengths: jax.Array,
    marks: tuple[int, int],
    eps: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """States `[B * T, D]`, the real tokens `[B, T]`, and what is added to attention's scores."""
    width = tokens.shape[1] + 2
    index, last = jnp.arange(width, dtype=lengths.dtype)[None], lengths[:, None] + 1
    ids = jnp.pad(tokens, ((0, 0), (1, 1)), constant_values=marks[0])
    x = words[jnp.where(index >= last, marks[1], ids)] + positions[None, :width]
    real = index <= last
    bias = jnp.where(real, np.float32(0), np.float32(-1e30))[:, None, None]
    if distances is not None:
        bias += distances[_distance_buckets(width)].transpose(2, 0, 1)[None]
    return norm(x.reshape(-1, x.shape[-1]), eps), real, bias


def _distance_buckets(width: int) -> np.ndarray:
    """T5's: one for each small distance, then wider ones, and others again for later keys."""
    ahead, side = np.arange(width)[None] - np.arange(width)[:, None], DISTANCE_BUCKETS // 2
    distance, exact = np.abs(ahead), side // 2
    octaves = np.log2(np.maximum(distance, 1) / exact) / math.log2(_FARTHEST / exact)
    wide = np.minimum(exact + (octaves * (side - exact)).astype(int), side - 1)
    return side * (ahead > 0) + np.where(distance < exact, distance, wide)


@partial(jax.jit, static_argnames=("heads", "eps", "precision"))
def _block(
    block: Block, x: jax.Array, bias: jax.Array, heads: int, eps: float, precision: str
) -> jax.Array:
    def through(name: str, inputs: jax.Array) -> jax.Array:
        return block.matrices[name](inputs, precision) + block.biases[name][None]

    shape = bias.shape[0], bias.shape[-1], heads, x.shape[-1] // heads
    q, k, v = (through(name, x).reshape(shape).swapaxes(1, 2) for name in "qkv")
    scores = jnp.matmul(q * shape[-1] ** -0.5, k.mT, precision="highest") + bias
    mixed = jnp.matmul(jax.nn.softmax(scores), v, precision="highest").swapaxes(1, 2)
    x = block.attention_norm(x + through("out", mixed.reshape(x.shape)), eps)
    wide = through("up", x)
    # GELU by erf: `jax.nn.gelu` goes through erfc, which is several times slower on a CPU.
    wide *= 0.5 + 0.5 * jax.lax.erf(wide * 0.5**0.5)
    return block.ffn_norm(x + through("down", wide), eps)


@partial(jax.jit, static_argnames="pool")
def _pool(last: jax.Array, first: jax.Array, real: jax.Array, pool: str) -> jax.Array:
    states = jnp.stack([x.reshape(*real.shape, x.shape[-1]) for x in (last, first)], 1)
    sums = jnp.where(real[:, None, :, None], states, 0).sum(2)
    return unit(sums.at[:, 0].set(states[:, 0, 0]) if pool == "first" else sums)
