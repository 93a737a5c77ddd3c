"""Prefilling one prompt at a time on a CPU, after the longest prefix that is already known.

A shared prefill costs 512 tokens however few it holds. This costs the new tokens alone, and is
used only for lengths at which a trial gave the batched path's bits.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cmfjax.model.decode import paths, trials
from cmfjax.model.decode.paths import Tokens
from cmfjax.model.loading import Model

# More short prompts than this cost less in a shared prefill.
_MOST_IN_TURN, _MOST_PREFIXES = 8, 256
_tried: dict[Hashable, dict[int, trials.Way | None]] = {}


def padded_length(length: int) -> int:
    return paths.prefill_shape(length, "batched").padded(length)


def with_room(stacked: np.ndarray, slots: int) -> list[Any]:
    """One sequence's cache, from keys and values `[layers, 2, 1, kv_heads, tokens, head_dim]`."""
    room = [(0, 0)] * 4 + [(0, slots - stacked.shape[4]), (0, 0)]
    return [(keys, values) for keys, values in np.pad(stacked, room)]


class Prefiller:
    """One lane's, and for one thread. It keeps the latest prefixes that fit in `most_bytes`."""

    def __init__(self, model: Model, most_bytes: int) -> None:
        self.model, self.unswapped, self._most_bytes = model, trials.unswapped(model), most_bytes
        self.form = model.config, trials.form(model.weights)
        self._ways = _tried.setdefault(self.form, {})
        self._known: dict[tuple[tuple[int, ...], int], np.ndarray] = {}
        self.reused_tokens = 0

    def keeps_bits(self, length: int) -> bool:
        if (padded := padded_length(length)) not in self._ways:
            self._ways[padded] = trials.try_prefill(self.model, padded)
        return self._ways[padded] is not None

    def takes(self, prompts: Mapping[int, Tokens]) -> list[int]:
        """Those that are better run here than in batches."""
        short = {
            i for i, ids in prompts.items() if paths.prefill_shape(len(ids), "batched").rows > 1
        }
        left = short if len(short) > _MOST_IN_TURN else ()
        return [i for i, ids in prompts.items() if i not in left and self.keeps_bits(len(ids))]

    def prefill(self, ids: Tokens) -> tuple[np.ndarray, np.ndarray]:
        """The keys and values that `with_room` takes, and the last token's final hidden state."""
        model, known, cache = self._recall(ids, len(ids) - 1, self.model.config.layers)
        rows = paths.prefill_shape(len(ids), "batched").rows
        for start, size in _pieces(known, len(ids)):
            last = len(ids) - 1 - start
            keep = np.full(rows, last, np.int32) if last < size else None
            output = trials.extend(model, cache, ids[start : start + size], start, size, keep=keep)
            cache = [*output.cache]
        return self._remember(ids, len(ids), cache), np.asarray(output.hidden)[0]

    def states(self, ids: Tokens, first: int, layers: Sequence[int]) -> dict[int, np.ndarray]:
        """The hidden states from position `first` on, after each of `layers`, which ascend."""
        model, known, cache = self._recall(ids, first, layers[-1] + 1)
        found: dict[int, list[Any]] = {layer: [] for layer in layers}
        for start, size in _pieces(known, len(ids)):
            hidden, done = None, 0
            for layer in layers:
                span = range(done, layer + 1)
                output = trials.extend(
                    model, cache, ids[start : start + size], start, size, span, hidden
                )
                hidden, cache[done : span.stop], done = output.hidden, output.cache, span.stop
                found[layer].append(hidden)
        if known < first:
            self._remember(ids, first, cache)
        wanted = slice(first - known, len(ids) - known)
        return {layer: np.concatenate(parts, 1)[0, wanted] for layer, parts in found.items()}

    def _recall(self, ids: Tokens, most: int, depth: int) -> tuple[Model, int, list[Any]]:
        """The form to run, how many of the first `most` tokens are known, and their cache."""
        config, wanted = self.model.config, tuple(ids[:most])
        way = self._ways[padded_length(len(ids))]
        assert way, "`takes` leaves such prompts to a batch"
        model = self.model if way.swapped else self.unswapped
        alike = {
            length
            for length, other in [*self._ways.items()]
            if other and all(a == b for a, b in zip(other.digests, way.digests, strict=False))
        }
        shared = {
            key: paths.shared_length(key[0], wanted)
            for key, stacked in self._known.items()
            if key[1] in alike and len(stacked) >= depth
        }
        if not shared:
            empty = np.zeros((depth, 2, 1, config.kv_heads, 0, config.head_dim), np.float32)
            return model, 0, with_room(empty, way.slots)
        best = max(reversed(shared), key=shared.__getitem__)
        stacked = self._known[best] = self._known.pop(best)
        self.reused_tokens += shared[best]
        return model, shared[best], with_room(stacked[:depth, ..., : shared[best], :], way.slots)

    def _remember(self, ids: Tokens, count: int, cache: list[Any]) -> np.ndarray:
        stacked = np.array([[np.asarray(x)[:, :, :count] for x in pair] for pair in cache])
        self._known[tuple(ids[:count]), padded_length(len(ids))] = stacked
        held = sum(known.nbytes for known in self._known.values())
        while held > self._most_bytes or len(self._known) > _MOST_PREFIXES:
            held -= self._known.pop(next(iter(self._known))).nbytes
        return stacked


def _pieces(start: int, end: int) -> Iterator[tuple[int, int]]:
    """Each piece's start and size: the largest that is more than half full."""
    while start < end:
        size = max((s for s in trials.PIECES if 2 * (end - start) > s), default=trials.PIECES[0])
        yield start, size
        start += size
