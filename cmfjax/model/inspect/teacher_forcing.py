"""Running a model over given replies, without generating."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.model.decode.paths import batch_sizes
from cmfjax.model.loading import Model
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.forward import embed, readout, run_layers
from cmfjax.overlap import overlapped
from cmfjax.packing import Example, pack, packed_mask, window_for


@dataclass(frozen=True)
class ReplyScores:
    """One value for each example."""

    loss: np.ndarray
    """Mean negative log-likelihood of the reply's tokens."""
    predicted: np.ndarray
    """How many of the reply's tokens were the model's top token."""
    tokens: np.ndarray


def row_batches(config: ModelConfig, rows: int, window: int) -> list[np.ndarray]:
    """Row indices in batches of one size; the last batch repeats the last row."""
    size = max(batch_sizes().tokens // window, 1) * config.layout.count
    return [np.minimum(np.arange(start, start + size), rows - 1) for start in range(0, rows, size)]


def score_replies(model: Model, examples: Sequence[Example]) -> ReplyScores:
    packed = pack(examples, window_for(examples))

    def score(rows: np.ndarray) -> tuple[jax.Array, jax.Array]:
        ids, positions, members = (
            jnp.asarray(x[rows]) for x in (packed.tokens, packed.positions, packed.examples)
        )
        embedded, mask = embed(model.config, model.weights, ids), packed_mask(members, positions)
        hidden = run_layers(model.config, model.weights, embedded, positions, mask).hidden
        labelled = jnp.take_along_axis(hidden, packed.slots[rows][..., None], axis=1)
        logits = readout(model.config, model.weights, labelled)
        return model.config.layout.fetch(score_tokens(logits, packed.labels[rows]))

    scored = overlapped(score, row_batches(model.config, *packed.tokens.shape))
    nll, hit = (np.concatenate(parts)[: len(packed)] for parts in zip(*scored, strict=True))
    owners = packed.label_owners

    def by_example(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners[owners >= 0], values[owners >= 0], len(examples))

    tokens = np.array([len(example.reply) for example in examples])
    return ReplyScores(by_example(nll) / tokens, by_example(hit).astype(int), tokens)


@jax.jit
def score_tokens(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    chosen = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[..., None], axis=-1)[..., 0]
    return jax.nn.logsumexp(logits, axis=-1) - chosen, logits.argmax(-1) == labels
