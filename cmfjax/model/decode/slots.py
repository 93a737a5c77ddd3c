"""A decoding batch whose rows are taken and freed one at a time, for continuous batching.

It runs the programs that `generate` runs, in the same shapes, so each row gets the same bits.
With a `Prefiller`, a few run outside the batch instead, wherever a trial shows the same bits.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cmfjax.model.decode import generation, paths, trials
from cmfjax.model.decode.drafts import TOKENS_A_STEP, LoneSequence
from cmfjax.model.decode.loop import DecodeState, row_keys
from cmfjax.model.decode.paths import ForwardPath, Tokens
from cmfjax.model.decode.prefixes import Prefiller, with_room
from cmfjax.model.decode.sampling import GREEDY
from cmfjax.model.loading import Model
from cmfjax.model.nn.forward import readout
from cmfjax.model.settings import BF16

# A step outside the batch costs about as much as this many of its rows.
_ROWS_A_LONE_STEP = 16
_tried: dict[Hashable, int | None] = {}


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

    def __init__(self, model: Model, shape: Shape, prefiller: Prefiller | None = None) -> None:
        self.model, self.shape, self._prefiller = model, shape, prefiller
        self._ids: dict[int, list[int]] = {}
        self._outside: dict[int, LoneSequence] = {}

    def start(self, prompts: Mapping[int, Tokens]) -> dict[int, np.ndarray]:
        """Put prompts into the rows that name them. Returns each one's first logits."""
        model, logits = self.model, dict[int, np.ndarray]()
        self._ids |= {row: [*ids] for row, ids in prompts.items()}
        self._outside = {row: s for row, s in self._outside.items() if row not in prompts}
        if self._prefiller and (taken := self._prefiller.takes(prompts)):
            last = np.zeros((self.shape.rows, model.config.hidden), np.float32)
            for row in taken:
                stacked, last[row] = self._prefiller.prefill(prompts[row])
                self._outside[row] = LoneSequence(with_room(stacked, self.shape.capacity))
            logits |= self._read(last, taken)
        if rest := {row: ids for row, ids in prompts.items() if row not in logits}:
            for batch in paths.batches(model.config, rest, self.shape.path):
                output = generation.prefill(model, batch, keep=batch.rows.members[:, -1])
                for place, row in enumerate(batch.indices):
                    self._group.copy_in(batch, output, place, row, 1)
            logits |= self._read(self._group.last_hidden, [*rest])
        return logits

    def step(self, tokens: Mapping[int, int]) -> dict[int, np.ndarray]:
        """Feed one token to every row in use. The other rows are free from now on."""
        self._ids = {row: [*self._ids[row], token] for row, token in tokens.items()}
        self._outside = {row: s for row, s in self._outside.items() if row in tokens}
        few = len(tokens) <= max(self.shape.rows // _ROWS_A_LONE_STEP, 1)
        if few and (alone := self.lone_model):
            for row in tokens.keys() - self._outside.keys():
                self._outside[row] = LoneSequence(_take_row(self._group.cache, row))
            return {row: self._outside[row].step(alone, self._ids[row]) for row in tokens}
        while self._outside:
            row, sequence = self._outside.popitem()
            self._group.cache = _put_row(self._group.cache, tuple(sequence.cache), row)
        return self._step_batch()

    def warm(self, lengths: list[int]) -> None:
        """Compile what prompts of `lengths` can need. That takes one layer of each kind."""
        model, group = self.model, self._group
        for length in lengths:
            shared = paths.prefill_shape(length, self.shape.path).rows > 1
            if self._prefiller and self._prefiller.keeps_bits(length) and not shared:
                continue
            [batch] = paths.batches(model.config, {0: [0] * length}, self.shape.path)
            for layer in trials.unlike_layers(model):
                generation.prefill(model, batch, layer)
                output = generation.prefill(model, batch, layer, keep=batch.rows.members[:, -1])
            group.copy_in(batch, replace(output, cache=output.cache * model.config.layers), 0, 0, 1)
        self._read(group.last_hidden, [0])
        self._ids = {0: [0]}
        self._step_batch()
        if self._prefiller:
            group.cache = _put_row(group.cache, _take_row(group.cache, 0), 0)
            self.step({0: 0})

    @cached_property
    def lone_model(self) -> Model | None:
        """The model in a form whose steps outside the batch have the batch's bits, if any has."""
        if self._prefiller is None:
            return None
        forms, key = [self.model, self._prefiller.unswapped], (self._prefiller.form, self.shape)
        if key not in _tried:
            _tried[key] = Slots(self.model, self.shape)._try_steps(forms)
        return None if (passed := _tried[key]) is None else forms[passed]

    def _try_steps(self, forms: list[Model]) -> int | None:
        (rows, capacity, _), config = self.shape, self.model.config
        shape = (config.layers, 2, 1, config.kv_heads, capacity, config.head_dim)
        cache = tuple(
            with_room(np.random.default_rng(0).standard_normal(shape, np.float32), capacity)
        )
        tokens, start = trials.random_ids(self.model, TOKENS_A_STEP), capacity - TOKENS_A_STEP
        self._ids[0], self._outside[0] = [0] * start, LoneSequence(cache)
        # Rounding to bfloat16 hides most differences, so that trial is longer.
        rounds = config.precision == BF16
        wanted = np.stack([self.step({0: token})[0] for token in tokens[: None if rounds else 2]])
        for index, alone in enumerate(forms):
            found = LoneSequence(cache).run(alone, tokens, start)[: len(wanted)]
            sizes = (rows, capacity, TOKENS_A_STEP)
            if trials.same_bits(found, wanted) and (
                not rounds or trials.steps_alike_in_float32(self.model, alone, *sizes)
            ):
                return index
        return None

    @cached_property
    def _group(self) -> generation.Group:
        return generation.Group.empty(self.model, self.shape.rows, self.shape.capacity)

    def _read(self, hidden: Any, rows: list[int]) -> dict[int, np.ndarray]:
        config = self.model.config
        logits = config.layout.fetch(readout(config, self.model.weights, hidden))
        return {row: np.array(logits[row]) for row in rows}

    def _step_batch(self) -> dict[int, np.ndarray]:
        (rows, capacity, _), config, used = self.shape, self.model.config, [*self._ids]
        fed, newest = np.zeros((rows, capacity), np.int32), np.zeros(rows, np.int32)
        for row, ids in self._ids.items():
            newest[row], fed[row, len(ids) - 1] = len(ids) - 1, ids[-1]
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
        self._group.cache = decoder.state.cache
        logits = config.layout.fetch(decoder.state.logits)
        return {row: np.array(logits[row]) for row in used}


@jax.jit
def _take_row(cache: Any, row: int) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, row, 1), cache)


@partial(jax.jit, donate_argnums=0)
def _put_row(cache: Any, own: Any, row: int) -> Any:
    return jax.tree.map(lambda x, one: lax.dynamic_update_slice_in_dim(x, one, row, 0), cache, own)
