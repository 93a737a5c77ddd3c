"""Running many prompts: prefill in length buckets, then decode in batches of one KV capacity."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cmfjax.devices import Layout
from cmfjax.model.decode import paths
from cmfjax.model.decode.loop import DecodeState, begin, decode, decode_streamed, row_keys
from cmfjax.model.decode.paths import Batch, ForwardPath, Tokens
from cmfjax.model.decode.sampling import GREEDY, Sampling, check_request
from cmfjax.model.linear.streamed import for_one_token
from cmfjax.model.loading import Model
from cmfjax.model.nn.attention import KeysValues
from cmfjax.model.nn.forward import Output, embed, readout, run_layers
from cmfjax.overlap import overlapped
from cmfjax.progress import Progress, silent

_STREAM_STEPS = 2


def generate(
    model: Model,
    prompts: Sequence[Tokens],
    max_tokens: int,
    *,
    sampling: Sampling = GREEDY,
    key: jax.Array | None = None,
    path: ForwardPath = "batched",
    progress: Progress = silent,
) -> list[list[int]]:
    """Continue each prompt's token ids. A reply that stops ends with its stop token.

    Args:
        key: Needed unless `sampling` is greedy. Prompt `i` draws from `fold_in(key, i)`.
        path: `batched` makes each result independent of the other prompts, bit for bit;
            `single` runs them one by one, which is faster for one or two.
    """
    numbered = dict(enumerate(prompts))
    replies = generate_numbered(model, numbered, max_tokens, sampling, key, path, progress)
    return [replies[index] for index in numbered]


def generate_numbered(
    model: Model,
    prompts: Mapping[int, Tokens],
    max_tokens: int,
    sampling: Sampling,
    key: jax.Array | None,
    path: ForwardPath,
    progress: Progress,
) -> dict[int, list[int]]:
    """`generate` for part of a request, in which each prompt keeps its own random stream."""

    def finish(decoder: Decoder) -> dict[int, list[int]]:
        decoder.advance(max_tokens - 1)
        tokens, newest = model.config.layout.fetch((decoder.state.tokens, decoder.state.newest))
        return {
            index: tokens[row, len(prompts[index]) : newest[row] + 1].tolist()
            for row, index in enumerate(decoder.indices)
        }

    replies: dict[int, list[int]] = {}
    stop_ids = _stop_ids(model.frame.stop_ids)
    decoders = _prefilled(model, prompts, max_tokens, sampling, key, path, stop_ids)
    for finished in overlapped(finish, decoders):
        replies |= finished
        progress("Generating", len(replies), len(prompts))
    return replies


def stream(
    model: Model,
    prompt: Tokens,
    max_tokens: int,
    *,
    sampling: Sampling = GREEDY,
    key: jax.Array | None = None,
) -> Iterator[int]:
    """The tokens that `generate` gives on the `single` path, as they arrive."""
    stop_ids = _stop_ids(model.frame.stop_ids)
    [decoder] = _prefilled(model, {0: prompt}, max_tokens, sampling, key, "single", stop_ids)
    sent = len(prompt)
    while True:
        state = decoder.state
        tokens, newest, finished = model.config.layout.fetch(
            (state.tokens, state.newest, state.finished)
        )
        fresh = tokens[0, sent : newest[0] + 1].tolist()
        sent += len(fresh)
        yield from fresh
        steps = min(len(prompt) + max_tokens - sent, _STREAM_STEPS)
        if finished[0] or not steps:
            return
        del tokens, newest, finished  # views of buffers that the next call reuses
        decoder.advance(steps)


def greedy_logits(
    model: Model, prompts: Sequence[Tokens], steps: int, path: ForwardPath = "batched"
) -> Iterator[tuple[int, np.ndarray]]:
    """Each prompt's index and logits `[steps + 1, V]`: its last position, then each greedy step.

    Stop tokens are fed like any other. The compiled programs are the ones that `generate` runs.
    Prompts come in no particular order, a few batches in memory at a time.
    """

    def record(decoder: Decoder) -> tuple[list[int], np.ndarray]:
        indices = decoder.indices
        logits = np.empty((len(indices), steps + 1, model.config.vocab), np.float32)
        for step in range(steps + 1):
            decoder.advance(min(step, 1))
            logits[:, step] = model.config.layout.fetch(decoder.state.logits)[: len(indices)]
        return indices, logits

    never = _stop_ids([-1] * len(model.frame.stop_ids))
    decoders = _prefilled(model, dict(enumerate(prompts)), steps + 1, GREEDY, None, path, never)
    for indices, logits in overlapped(record, decoders):
        yield from zip(indices, logits, strict=True)


def prefill(
    model: Model,
    batch: Batch,
    layers: range | None = None,
    hidden: jax.Array | None = None,
    keep: jax.Array | None = None,
) -> Output:
    """Run `layers` over a batch, from its embeddings or from the `hidden` of the layers before."""
    config, weights = model.config, model.weights
    hidden = embed(config, weights, jnp.asarray(batch.tokens)) if hidden is None else hidden
    positions = jnp.asarray(batch.positions)
    return run_layers(config, weights, hidden, positions, layers=layers, rows=batch.rows, keep=keep)


def _stop_ids(ids: Sequence[int]) -> jax.Array:
    return jnp.asarray(np.array(ids, np.int32))


def _prefilled(
    model: Model,
    prompts: Mapping[int, Tokens],
    new_tokens: int,
    sampling: Sampling,
    key: jax.Array | None,
    path: ForwardPath,
    stop_ids: jax.Array,
) -> Iterator["Decoder"]:
    """Decoders that cover `prompts`."""
    check_request(new_tokens, sampling, key)
    paths.check_prompts(model.config, [*prompts.values()], new_tokens)
    for group in _groups(model, prompts, new_tokens, path):
        padding = [0] * group.free
        lengths = np.array([len(prompts[i]) for i in group.indices] + padding, np.int32)
        logits = readout(model.config, model.weights, group.last_hidden)
        keys = row_keys(key, np.array(group.indices + padding, np.int32))
        ids = np.zeros((len(lengths), group.cache[0][0].shape[2]), np.int32)
        for row, index in enumerate(group.indices):
            ids[row, : lengths[row]] = prompts[index]
        state = begin(
            sampling, group.cache, jnp.asarray(lengths), logits, keys, stop_ids, jnp.asarray(ids)
        )
        yield Decoder(model, sampling, stop_ids, group.indices, model.config.layout.by_rows(state))


@dataclass
class Decoder:
    model: Model
    sampling: Sampling
    stop_ids: jax.Array
    indices: list[int]
    """Which prompts fill the first rows of `state`."""
    state: DecodeState

    def advance(self, steps: int) -> None:
        if steps:
            self.state = self._decode(self.state, steps, self.stop_ids)

    @cached_property
    def _decode(self) -> Callable[[DecodeState, int, jax.Array], DecodeState]:
        config, weights = self.model.config, self.model.weights
        alone = len(self.state.newest) == config.layout.count == 1
        if alone and jax.default_backend() == "cpu":
            return partial(decode_streamed, config, self.sampling, for_one_token(weights))
        return partial(decode, config, self.sampling, weights)


@dataclass
class Group:
    """A decoding batch while prefilled prompts are moved into it."""

    layout: Layout
    indices: list[int]
    cache: tuple[KeysValues, ...]
    last_hidden: jax.Array

    @classmethod
    def empty(cls, model: Model, rows: int, capacity: int) -> "Group":
        config = model.config
        shape = (rows, config.kv_heads, capacity, config.head_dim)
        zeros = partial(jnp.zeros, dtype=jnp.float32)
        cache = (config.layout.by_rows((zeros(shape), zeros(shape))) for _ in range(config.layers))
        return cls(config.layout, [], tuple(cache), zeros((rows, config.hidden)))

    @property
    def free(self) -> int:
        return len(self.last_hidden) - len(self.indices)

    def take(self, batch: Batch, output: Output, start: int, end: int) -> int:
        """Move in as many of the batch's rows from `start` to `end` as fit; return how many."""
        count = min(self.free, end - start)
        self.copy_in(batch, output, start, len(self.indices), count)
        self.indices += batch.indices[start : start + count]
        return count

    def copy_in(self, batch: Batch, output: Output, start: int, first: int, count: int) -> None:
        """Copy `count` of the batch's rows, from `start` on, to the rows from `first` on."""
        self.cache = tuple(
            _store(self.layout, *pair, batch.rows.members, start, first, count)
            for pair in zip(self.cache, output.cache, strict=True)
        )
        self.last_hidden = _store_last(self.last_hidden, output.hidden, start, first, count)


def _groups(
    model: Model, prompts: Mapping[int, Tokens], new_tokens: int, path: ForwardPath
) -> Iterator[Group]:
    """Each group as it fills up."""

    def run(batch: Batch) -> tuple[Batch, Output]:
        return batch, prefill(model, batch, keep=batch.rows.members[:, -1])

    capacities = {i: paths.cache_capacity(len(ids), new_tokens) for i, ids in prompts.items()}
    groups: dict[int, Group] = {}
    waiting = Counter(capacities.values())
    for batch, output in overlapped(run, paths.batches(model.config, prompts, path)):
        start = 0
        for capacity, alike in groupby(capacities[index] for index in batch.indices):
            end = start + len(list(alike))
            while start < end:
                if capacity not in groups:
                    rows = paths.decode_rows(capacity, new_tokens, path, model.config.layout.count)
                    groups[capacity] = Group.empty(model, rows, capacity)
                taken = groups[capacity].take(batch, output, start, end)
                start, waiting[capacity] = start + taken, waiting[capacity] - taken
                if not (groups[capacity].free and waiting[capacity]):
                    yield groups.pop(capacity)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _store(
    layout: Layout,
    cache: KeysValues,
    flat: KeysValues,
    members: jax.Array,
    start: int,
    first: int,
    count: int,
) -> KeysValues:
    """Copy `count` sequences from row `start` of a prefill to row `first` of `cache`."""
    positions = jnp.minimum(jnp.arange(cache[0].shape[2]), members.shape[1] - 1)

    def store_row(row: jax.Array, cache: KeysValues) -> KeysValues:
        tokens = members[start + row][positions]
        return jax.tree.map(
            lambda c, f: lax.dynamic_update_slice_in_dim(c, f[:, :, tokens], first + row, 0),
            cache,
            flat,
        )

    def store_all(old: jax.Array, new: jax.Array) -> jax.Array:
        moved = jnp.arange(len(old)) - first
        rows = new[0][:, members[start + moved][:, positions]].swapaxes(0, 1)
        return jnp.where(((moved >= 0) & (moved < count))[:, None, None, None], rows, old)

    flat = layout.whole(flat)
    if jax.default_backend() != "cpu":  # a GPU would wait for its host after every row
        return layout.by_rows(jax.tree.map(store_all, cache, flat))
    return layout.by_rows(lax.fori_loop(0, count, store_row, cache))


@jax.jit
def _store_last(last: jax.Array, found: jax.Array, start: int, first: int, count: int) -> jax.Array:
    moved = jnp.arange(len(last)) - first
    return jnp.where(((moved >= 0) & (moved < count))[:, None], found[start + moved], last)
