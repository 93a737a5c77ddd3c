"""A decoding batch whose rows are taken and freed one at a time, for continuous batching.

It runs the programs that `generate` runs, in the same shapes, so each row gets the same bits.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from cmfjax.model.decode import generation, paths
from cmfjax.model.decode.loop import DecodeState, row_keys
from cmfjax.model.decode.paths import ForwardPath, Tokens
from cmfjax.model.decode.sampling import GREEDY
from cmfjax.model.loading import Model
from cmfjax.model.nn.forward import readout


class Shape(NamedTuple):
    rows: int
    capacity: int
    path: ForwardPath

    @classmethod
    def of(cls, model: Model, length: int, new_tokens: int, path: ForwardPath) -> "Shape":
        capacity = paths.cache_capacity(length, new_tokens)
        return cls(
            paths.decode_rows(capacity, new_tokens, path, model.config.layout.count), capacity, path
        )


class Slots:
    """The caller picks each token from the logits that it is given."""

    def __init__(self, model: Model, shape: Shape) -> None:
        self.model, self.shape = model, shape
        self._group = generation.Group.empty(model, shape.rows, shape.capacity)
        self._lengths = np.zeros(shape.rows, np.int32)

    def start(self, prompts: Mapping[int, Tokens]) -> dict[int, np.ndarray]:
        """Put prompts into the rows that name them. Returns each one's first logits."""
        model, group = self.model, self._group
        for batch in paths.batches(model.config, prompts, self.shape.path):
            output = generation.prefill(model, batch, keep=batch.rows.members[:, -1])
            for place, row in enumerate(batch.indices):
                group.copy_in(batch, output, place, row, 1)
                self._lengths[row] = len(prompts[row])
        logits = model.config.layout.fetch(readout(model.config, model.weights, group.last_hidden))
        return {row: np.array(logits[row]) for row in prompts}

    def step(self, tokens: Mapping[int, int]) -> dict[int, np.ndarray]:
        """Feed one token to every row in use. The other rows are free from now on."""
        (rows, capacity, _), config, used = self.shape, self.model.config, [*tokens]
        fed, newest = np.zeros((rows, capacity), np.int32), np.zeros(rows, np.int32)
        newest[used] = self._lengths[used]
        fed[used, newest[used]] = [*tokens.values()]
        state = DecodeState(
            self._group.cache,
            jnp.asarray(fed),
            jnp.asarray(newest),
            jnp.zeros((rows, config.vocab), jnp.float32),
            jnp.zeros(rows, bool),
            row_keys(None, np.zeros(rows, np.int32)),
        )
        never = jnp.full(len(self.model.frame.stop_ids), -1, jnp.int32)
        decoder = generation.Decoder(self.model, GREEDY, never, used, config.layout.by_rows(state))
        decoder.advance(1)
        self._group = replace(self._group, cache=decoder.state.cache)
        self._lengths[used] += 1
        logits = config.layout.fetch(decoder.state.logits)
        return {row: np.array(logits[row]) for row in used}
