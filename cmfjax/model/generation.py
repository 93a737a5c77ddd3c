"""Running many prompts: prefill in length buckets, then decode in batches of one KV capacity."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.errors import InputError
from cmfjax.model import paths
from cmfjax.model.decoding import DecodeState, begin, decode
from cmfjax.model.forward import KeysValues, Output, embed, readout, run_layers
from cmfjax.model.loading import Model
from cmfjax.model.paths import Batch, ForwardPath, Tokens
from cmfjax.model.sampling import GREEDY, Sampling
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
    replies: dict[int, list[int]] = {}
    stop_ids = _stop_ids(model.frame.stop_ids)
    for indices, state in _prefilled(model, prompts, max_tokens, sampling, key, path, stop_ids):
        if max_tokens > 1:
            state = decode(model.config, sampling, model.weights, state, max_tokens - 1, stop_ids)
        tokens, newest = np.asarray(state.tokens), np.asarray(state.newest)
        for row, index in enumerate(indices):
            replies[index] = tokens[row, len(prompts[index]) : newest[row] + 1].tolist()
        progress("Generating", len(replies), len(prompts))
    return [replies[index] for index in range(len(prompts))]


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
    [(_, state)] = _prefilled(model, [prompt], max_tokens, sampling, key, "single", stop_ids)
    sent = len(prompt)
    while True:
        tokens, newest, finished = jax.device_get((state.tokens, state.newest, state.finished))
        fresh = tokens[0, sent : newest[0] + 1].tolist()
        sent += len(fresh)
        yield from fresh
        steps = min(len(prompt) + max_tokens - sent, _STREAM_STEPS)
        if finished[0] or not steps:
            return
        del tokens, newest, finished  # views of buffers that the next call reuses
        state = decode(model.config, sampling, model.weights, state, steps, stop_ids)


def greedy_logits(
    model: Model, prompts: Sequence[Tokens], steps: int, path: ForwardPath = "batched"
) -> Iterator[tuple[int, np.ndarray]]:
    """Each prompt's index and logits `[steps + 1, V]`: its last position, then each greedy step.

    Stop tokens are fed like any other. The compiled programs are the ones that `generate` runs.
    Prompts come in no particular order, one batch in memory at a time.
    """
    never = _stop_ids([-1] * len(model.frame.stop_ids))
    for indices, state in _prefilled(model, prompts, steps + 1, GREEDY, None, path, never):
        logits = np.empty((len(indices), steps + 1, model.config.vocab), np.float32)
        for step in range(steps + 1):
            if step:
                state = decode(model.config, GREEDY, model.weights, state, 1, never)
            logits[:, step] = np.asarray(state.logits)[: len(indices)]
        yield from zip(indices, logits, strict=True)


def prefill(
    model: Model, batch: Batch, layers: range | None = None, hidden: jax.Array | None = None
) -> Output:
    """Run `layers` over a batch, from its embeddings or from the `hidden` of the layers before."""
    config, weights = model.config, model.weights
    hidden = embed(config, weights, jnp.asarray(batch.tokens)) if hidden is None else hidden
    return run_layers(
        config, weights, hidden, jnp.asarray(batch.positions), layers=layers, rows=batch.rows
    )


def _stop_ids(ids: Sequence[int]) -> jax.Array:
    return jnp.asarray(np.array(ids, np.int32))


def _prefilled(
    model: Model,
    prompts: Sequence[Tokens],
    new_tokens: int,
    sampling: Sampling,
    key: jax.Array | None,
    path: ForwardPath,
    stop_ids: jax.Array,
) -> Iterator[tuple[list[int], DecodeState]]:
    if new_tokens < 1:
        raise InputError(f"ask for at least one token, not {new_tokens}")
    if key is None and sampling.temperature > 0:
        raise InputError("sampling needs a key, such as jax.random.key(0)")
    paths.check_prompts(model.config, prompts, new_tokens)
    by_capacity: dict[int, dict[int, Tokens]] = defaultdict(dict)
    for index, prompt in enumerate(prompts):
        by_capacity[paths.cache_capacity(len(prompt), new_tokens)][index] = prompt
    for capacity, members in sorted(by_capacity.items()):
        for group in _fill_groups(model, members, capacity, path):
            padding = [0] * (len(group.last_hidden) - len(group.indices))
            lengths = np.array([len(prompts[i]) for i in group.indices] + padding, np.int32)
            logits = readout(model.config, model.weights, group.last_hidden)
            keys = _row_keys(key, np.array(group.indices + padding, np.int32))
            cache = tuple(group.cache)
            yield (
                group.indices,
                begin(sampling, cache, jnp.asarray(lengths), logits, keys, stop_ids),
            )


@jax.jit
def _row_keys(key: jax.Array | None, indices: jax.Array) -> jax.Array:
    return jax.vmap(partial(jax.random.fold_in, jax.random.key(0) if key is None else key))(indices)


@dataclass
class _Group:
    """A decoding batch while prefilled prompts are moved into it."""

    indices: list[int]
    cache: list[KeysValues]
    last_hidden: jax.Array

    @classmethod
    def empty(cls, model: Model, rows: int, capacity: int) -> "_Group":
        config = model.config
        shape = (rows, config.kv_heads, capacity, config.head_dim)
        zeros = partial(jnp.zeros, dtype=jnp.float32)
        cache = [(zeros(shape), zeros(shape)) for _ in range(config.layers)]
        return cls([], cache, zeros((rows, config.hidden)))

    @property
    def free(self) -> int:
        return len(self.last_hidden) - len(self.indices)

    def take(self, batch: Batch, output: Output, start: int) -> int:
        """Move in as many of the batch's prompts from row `start` as fit; return how many."""
        count = min(self.free, len(batch.indices) - start)
        targets = np.full(len(batch.lengths), len(self.last_hidden), np.int32)  # dropped
        targets[start : start + count] = np.arange(count) + len(self.indices)
        rows = jnp.asarray(targets)
        self.cache = [_store(*pair, rows) for pair in zip(self.cache, output.cache, strict=True)]
        self.last_hidden = _store_last(self.last_hidden, output.hidden, batch.rows.members, rows)
        self.indices += batch.indices[start : start + count]
        return count


def _fill_groups(
    model: Model, prompts: dict[int, Tokens], capacity: int, path: ForwardPath
) -> Iterator[_Group]:
    group = None
    for batch in paths.batches(prompts, path):
        output, moved = prefill(model, batch), 0
        while moved < len(batch.indices):
            group = group or _Group.empty(model, paths.decode_rows(capacity, path), capacity)
            moved += group.take(batch, output, moved)
            if not group.free:
                yield group
                group = None
    if group:
        yield group


@partial(jax.jit, donate_argnums=0)
def _store(cache: KeysValues, prefilled: KeysValues, rows: jax.Array) -> KeysValues:
    length = min(prefilled[0].shape[2], cache[0].shape[2])
    return jax.tree.map(
        lambda c, p: c.at[rows, :, :length].set(p[:, :, :length], mode="drop"), cache, prefilled
    )


@jax.jit
def _store_last(
    last: jax.Array, hidden: jax.Array, members: jax.Array, rows: jax.Array
) -> jax.Array:
    return last.at[rows].set(hidden[0][members[:, -1]], mode="drop")
