"""Finding out whether one sequence, run in small pieces, gets the bits of the batched path.

The order of a program's sums depends on its shapes and never on its values. So one trial on random
tokens settles a shape for every prompt. The answer differs between processors and versions of XLA.
"""

import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from cmfjax.model.decode import paths
from cmfjax.model.decode.generation import prefill
from cmfjax.model.decode.paths import Tokens
from cmfjax.model.linear.dense import Dense, Unswapped
from cmfjax.model.loading import Model
from cmfjax.model.nn.forward import Output, embed, run_layers

PIECES = (16, 32, 128)
# XLA gives the attention of one sequence with fewer keys to another library than that of a batch.
_ROOMY = 32


class Way(NamedTuple):
    """How pieces get the bits of prompts that pad to one length."""

    swapped: bool
    """Whether the model's own products do, which are faster than those of `unswapped`."""
    slots: int
    digests: list[int]
    """One for each position. Two lengths with the same ones can share a prefix's cache."""


def extend(
    model: Model,
    cache: Sequence[Any],
    ids: Tokens,
    start: int,
    size: int,
    layers: range | None = None,
    hidden: jax.Array | None = None,
    keep: Any = None,
) -> Output:
    """Run `ids`, padded to `size`, after the first `start` tokens of one sequence's `cache`."""
    config, weights = model.config, model.weights
    tokens: Any = np.pad(np.array([ids], np.int32), ((0, 0), (0, size - len(ids))), "edge")
    positions: Any = start + np.arange(size, dtype=np.int32)[None]
    hidden = embed(config, weights, tokens) if hidden is None else hidden
    return run_layers(config, weights, hidden, positions, layers=layers, cache=cache, keep=keep)


def unswapped(model: Model) -> Model:
    def is_dense(node: object) -> bool:
        return isinstance(node, Dense)

    return jax.tree.map(lambda n: Unswapped(n) if is_dense(n) else n, model, is_leaf=is_dense)


def form(tree: object) -> Hashable:
    """Trees of one form run the same programs."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def unlike_layers(model: Model) -> list[range]:
    """One layer for each pair of programs that the model's layers run."""
    config = model.config
    kinds = {
        (form(layer), config.windows[index], index in config.unrotated): range(index, index + 1)
        for index, layer in enumerate(model.weights.layers)
    }
    return [*kinds.values()]


def random_ids(model: Model, count: int) -> list[int]:
    """Fewer are a prefix of more."""
    return np.random.default_rng(0).integers(model.config.vocab, size=count).tolist()


def same_bits(first: object, second: object) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.array_equal(a, b) for a, b in pairs)


def _precisions(model: Model) -> Iterator[Model]:
    """Rounding to bfloat16 hides most changes in a norm or in attention, so float32 runs too."""
    for precision in dict.fromkeys((model.config.precision, "highest")):
        yield replace(model, config=replace(model.config, precision=precision))


def try_prefill(model: Model, padded: int) -> Way | None:
    """The cheapest way to run a prompt that pads to `padded`. None if each changes a bit."""
    ids = random_ids(model, padded)
    [batch] = paths.batches(model.config, {0: ids})
    ways, states = [*product((True, False), dict.fromkeys((padded, max(padded, _ROOMY))))], []
    for whole, layer in product(_precisions(model), unlike_layers(model)):
        output = prefill(whole, batch, layer)
        last = np.asarray(prefill(whole, batch, layer, keep=batch.rows.members[:, -1]).hidden)
        hidden = np.asarray(output.hidden)[0, :padded]
        pair = tuple(np.asarray(x)[:, :, :padded] for x in output.cache[0])
        states += [hidden, *(x[0].swapaxes(0, 1).reshape(padded, -1) for x in pair)]
        passed = partial(_pieces_alike, whole, ids, layer, (hidden, pair, last))
        ways = [*filter(passed, ways)]
    digests = [zlib.crc32(row.tobytes()) for row in np.concatenate(states, 1)]
    return Way(*ways[0], digests) if ways else None


def _pieces_alike(
    model: Model, ids: Tokens, layer: range, wanted: tuple, way: tuple[bool, int]
) -> bool:
    (hidden, pair, last), (swapped, slots) = wanted, way
    model = model if swapped else unswapped(model)
    pair = tuple(np.pad(x, ((0, 0), (0, 0), (0, slots - len(ids)), (0, 0))) for x in pair)
    for size in (size for size in PIECES if size <= len(ids)):
        start, keep = len(ids) - size, np.full(len(last), size - 1, np.int32)
        piece = ([pair] * layer.stop, ids[start:], start, size, layer)
        found, kept = extend(model, *piece), extend(model, *piece, keep=keep)
        ours = np.asarray(found.hidden)[0], found.cache, np.asarray(kept.hidden)[0]
        if not same_bits(ours, (hidden[start:], pair, last[0])):
            return False
    return True


def steps_alike_in_float32(model: Model, alone: Model, rows: int, capacity: int, size: int) -> bool:
    """Whether each layer gives a token the same bits in a decoding batch and in a piece."""
    batched, alone = (
        replace(m, config=replace(m.config, precision="highest")) for m in (model, alone)
    )
    config, ids, start = batched.config, random_ids(model, 1), capacity - size
    shape = (2, 1, config.kv_heads, capacity, config.head_dim)
    pair = tuple(np.random.default_rng(0).standard_normal(shape, np.float32))
    repeated: Any = [tuple(x.repeat(rows, 0) for x in pair)] * config.layers
    tokens: Any = np.full((rows, 1), ids[0], np.int32)
    hidden, positions = embed(config, model.weights, tokens), tokens * 0 + start
    return all(
        same_bits(
            np.asarray(
                run_layers(
                    config, model.weights, hidden, positions, layers=layer, cache=repeated
                ).hidden
            )[0, 0],
            np.asarray(extend(alone, [pair] * config.layers, ids, start, size, layer).hidden)[0, 0],
        )
        for layer in unlike_layers(model)
    )
