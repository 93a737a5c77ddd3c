"""φ: the backbone's mean hidden state over a prompt's own tokens, at unit length."""

from collections.abc import Sequence
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.files import Json
from cmfjax.model import Model
from cmfjax.model.chat.frame import Frame
from cmfjax.model.decode import paths
from cmfjax.model.decode.generation import prefill
from cmfjax.model.decode.prefixes import Prefiller
from cmfjax.model.nn.config import ModelConfig
from cmfjax.overlap import overlapped
from cmfjax.progress import Progress, silent

# XLA sums fewer rows than this in another order.
_POOLED_ROWS = 8


def phi_spec(frame: Frame, layer: int) -> Json:
    return {
        "layer": layer,
        "pool": "span_mean",
        "norm": "unit",
        "prefix_ids": frame.encode(frame.prefix),
        "suffix_ids": frame.encode(frame.suffix),
    }


def span_mean(states: jax.Array, start: jax.Array | int, ends: jax.Array) -> jax.Array:
    """The mean of `states` `[B, T, H]` from `start` up to each row's end; zero if that is empty."""
    index = jnp.arange(states.shape[1], dtype=ends.dtype)[None]
    inside = (index >= start) & (index < ends[:, None])
    total = jnp.where(inside[..., None], states, 0).sum(1)
    return total / jnp.maximum(inside.sum(1, keepdims=True), 1).astype(total.dtype)


@jax.jit
def _pool(
    hidden: jax.Array, members: jax.Array, start: jax.Array | int, ends: jax.Array
) -> jax.Array:
    return span_mean(hidden[0][members], start, ends)


def _pool_alone(states: np.ndarray, start: int) -> np.ndarray:
    """`_pool` for one sequence, from its `states` after `start`."""
    end = start + len(states)
    shape = paths.prefill_shape(end, "batched")
    width, rows = shape.lengths[-1], min(shape.rows, _POOLED_ROWS)
    hidden = np.pad(states, ((start, width - end), (0, 0)))[None]
    members = np.tile(np.arange(width, dtype=np.int32), (rows, 1))
    return np.asarray(_pool(hidden, members, start, np.full(rows, end, np.int32)))[0]


@cache
def pools_alike(config: ModelConfig, width: int) -> bool:
    """Whether a sequence of this padded width has the same mean alone and in its batch."""
    [batch] = paths.batches(config, {0: [0] * width})
    hidden = np.random.default_rng(0).standard_normal(
        (*batch.tokens.shape, config.hidden), np.float32
    )
    in_batch = np.asarray(_pool(hidden, batch.rows.members, 0, batch.lengths))[0]
    return np.array_equal(in_batch, _pool_alone(hidden[0, :width], 0))


def mean_states(
    backbone: Model,
    sequences: Sequence[paths.Tokens],
    layers: Sequence[int],
    start: int,
    progress: Progress = silent,
    prefiller: Prefiller | None = None,
) -> dict[int, np.ndarray]:
    """The mean hidden state from position `start` on, after each of `layers`; zero if empty.

    One forward serves every layer, and stops at the deepest. A `prefiller` changes only the cost.
    """
    paths.check_prompts(backbone.config, [ids or [0] for ids in sequences])
    pending = {index: ids for index, ids in enumerate(sequences) if len(ids) > start}
    means = {
        layer: np.zeros((len(sequences), backbone.config.hidden), np.float32) for layer in layers
    }
    if prefiller:
        for index in prefiller.takes(pending):
            width = paths.prefill_shape(len(pending[index]), "batched").lengths[-1]
            if pools_alike(backbone.config, width):
                found = prefiller.states(pending.pop(index), start, sorted(means))
                for layer, states in found.items():
                    means[layer][index] = _pool_alone(states, start)

    def read(batch: paths.Batch) -> int:
        hidden, first = None, 0
        for layer in sorted(means):
            hidden = prefill(backbone, batch, range(first, layer + 1), hidden).hidden
            pooled = np.asarray(_pool(hidden, batch.rows.members, start, batch.lengths))
            means[layer][batch.indices], first = pooled[: len(batch.indices)], layer + 1
        return len(batch.indices)

    done = len(sequences) - len(pending)
    for count in overlapped(read, paths.batches(backbone.config, pending)):
        done += count
        progress("Reading prompts for the router", done, len(sequences))
    return means


def compute_phi(
    backbone: Model,
    texts: Sequence[str],
    layers: Sequence[int],
    prefix_ids: Sequence[int],
    progress: Progress = silent,
    prefiller: Prefiller | None = None,
) -> dict[int, np.ndarray]:
    """φ `[len(texts), H]` after each of `layers`.

    The frame's suffix comes after the pooled tokens and cannot affect them, so it is not run.
    """
    framed = [[*prefix_ids, *backbone.frame.encode_plain(text)] for text in texts]
    means = mean_states(backbone, framed, layers, len(prefix_ids), progress, prefiller)
    return {layer: unit_rows(mean) for layer, mean in means.items()}


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors / np.where(lengths == 0, 1, lengths)
