"""Forward paths: the fixed shapes that make a prompt's logits independent of its neighbours.

Every shape here is a function of the prompt's own length and the number of tokens asked for.
"""

import platform
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, takewhile
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.errors import InputError
from cmfjax.files import Json, sha256_json
from cmfjax.integers import ceil_div
from cmfjax.kernels.dispatch import picks_kernel
from cmfjax.model.decode.toolchain import describe_toolchain
from cmfjax.model.nn.attention import Rows
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.settings import BF16

ForwardPath: TypeAlias = Literal["batched", "single"]
Tokens: TypeAlias = Sequence[int]
# Raise this with any change to the shapes below or to the forward's arithmetic.
_REVISION, _BF16_REVISION = 2, 4
_PREFILL_ROWS, _SHORT_REPLY = 64, 32
# Prompts up to the last of these lengths share a prefill. Each length divides the last.
_SHARED_LENGTHS = (16, 32, 64, 128)


class BatchSizes(NamedTuple):
    tokens: int
    """Of one pass through the layers."""
    slots: int
    """Of one decoding batch's KV cache."""
    rows_if_short: int
    rows_if_long: int
    """Short replies, such as labels, come in bulk. Long ones end unevenly, and leave rows idle."""


def batch_sizes() -> BatchSizes:
    """For one device. A GPU multiplies a few hundred rows in the time that it reads a matrix."""
    if jax.default_backend() == "cpu":
        return BatchSizes(512, 4096, 64, 16)
    return BatchSizes(2048, 8192, 128, 64)


def padded_length(length: int) -> int:
    """Round up to one of four sizes per octave, and to a multiple of 4."""
    step = max(1 << max((length - 1).bit_length() - 3, 0), 4)
    return max(length + -length % step, 4)


def shared_length(first: Tokens, second: Tokens) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def cache_capacity(length: int, new_tokens: int) -> int:
    return max(1 << (length + new_tokens).bit_length(), 64)


def decode_rows(capacity: int, new_tokens: int, path: ForwardPath, devices: int = 1) -> int:
    sizes = batch_sizes()
    most = sizes.rows_if_short if new_tokens <= _SHORT_REPLY else sizes.rows_if_long
    return 1 if path == "single" else min(max(sizes.slots // capacity, 1), most) * devices


class PrefillShape(NamedTuple):
    tokens: int
    """The rows of every linear layer."""
    rows: int
    lengths: tuple[int, ...]
    """What attention pads a sequence to: the first of these that holds it."""

    def padded(self, length: int) -> int:
        return next(padded for padded in self.lengths if padded >= length)


def prefill_shape(length: int, path: ForwardPath) -> PrefillShape:
    if path == "single" or length > _SHARED_LENGTHS[-1]:
        return PrefillShape(padded_length(length), 1, (padded_length(length),))
    tokens = batch_sizes().tokens
    if jax.default_backend() == "cpu":
        return PrefillShape(tokens, _PREFILL_ROWS, _SHARED_LENGTHS)
    # One length to a batch, so that attention is one product of a fixed shape.
    padded = next(shared for shared in _SHARED_LENGTHS if shared >= length)
    return PrefillShape(tokens, 2 * tokens // padded, (padded,))


@dataclass(frozen=True)
class Batch:
    """Prompts laid end to end, so that the linear layers see almost no padding.

    A prefix that several prompts of one padded length share is stored once. Its values are the
    same bits in each of them, so sharing it changes no result.
    """

    indices: list[int]
    """Which prompts fill the first rows. The other rows are padding."""
    lengths: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    """`[1, N]`, like `tokens`."""
    rows: Rows


def batches(
    config: ModelConfig, prompts: Mapping[int, Tokens], path: ForwardPath = "batched"
) -> Iterator[Batch]:
    """Batches that cover `prompts`, shortest shapes first."""
    queues: dict[PrefillShape, dict[int, deque[int]]] = {}
    # In order, so that prompts with like prefixes are adjacent.
    for index in sorted(prompts, key=lambda index: list(prompts[index])):
        shape = prefill_shape(len(prompts[index]), path)
        padded = shape.padded(len(prompts[index]))
        queues.setdefault(shape, defaultdict(deque))[padded].append(index)
    parts = 1 if path == "single" else config.layout.count
    for shape in sorted(queues, key=lambda shape: shape.lengths):
        while any(queues[shape].values()):
            layouts = [_Layout(shape) for _ in range(parts)]
            # The long prompts go in first, and the short ones fill the room that is left.
            for layout, padded in product(layouts, reversed(shape.lengths)):
                layout.take(prompts, queues[shape][padded], padded)
            yield _join(layouts)


class _Layout:
    """A `Batch` while it is filled."""

    def __init__(self, shape: PrefillShape) -> None:
        self.shape, self.used, self.tiles_used = shape, 0, 0
        self.indices: list[int] = []
        self.spans: dict[int, tuple[int, int]] = {}
        self.tokens, self.positions = np.zeros((2, 1, shape.tokens), np.int32)
        self.lengths = np.zeros(shape.rows, np.int32)
        self.members, self.tiles = np.zeros((2, shape.rows, shape.lengths[-1]), np.int32)
        self.results = np.full_like(self.tiles, shape.tokens)

    def take(self, prompts: Mapping[int, Tokens], waiting: deque[int], padded: int) -> None:
        """Take prompts off `waiting` while they fit, into new tiles of `padded`-long rows."""
        tiles, results = (
            x[self.tiles_used :].reshape(-1, padded) for x in (self.tiles, self.results)
        )
        previous: Tokens = ()
        taken = 0
        while waiting and (row := len(self.indices)) < self.shape.rows:
            prompt = prompts[waiting[0]]
            shared = shared_length(prompt, previous)
            own = np.arange(shared, len(prompt))
            if self.used + len(own) > self.shape.tokens:
                break
            places, members = self.used + np.arange(len(own)), self.members[row]
            self.tokens[0, places], self.positions[0, places] = prompt[shared:], own
            members[:shared], members[own] = self.members[row - 1, :shared], places
            # Padding repeats the row's own last token, so that no neighbour's NaN can reach it.
            members[len(prompt) :], self.lengths[row] = members[len(prompt) - 1], len(prompt)
            tiles[taken], results[taken, own] = members[:padded], places
            self.indices.append(waiting.popleft())
            previous, taken, self.used = prompt, taken + 1, self.used + len(own)
        end = self.tiles_used + ceil_div(taken * padded, self.tiles.shape[1])
        self.spans[padded], self.tiles_used = (self.tiles_used, end), end


def _join(layouts: list[_Layout]) -> Batch:
    """One part for each device, end to end."""
    shape = layouts[0].shape
    lengths = np.concatenate([part.lengths for part in layouts])
    members = np.concatenate([part.members + n * shape.tokens for n, part in enumerate(layouts)])
    prompts_first = np.argsort(lengths == 0, kind="stable")
    arrays = (
        members[prompts_first],
        np.concatenate([part.tiles for part in layouts]),
        np.concatenate([part.results for part in layouts]),
        np.array([part.spans[length] for part in layouts for length in shape.lengths], np.int32),
    )
    across, tiles, results, spans = map(jnp.asarray, arrays)
    return Batch(
        [index for part in layouts for index in part.indices],
        lengths[prompts_first],
        np.concatenate([part.tokens for part in layouts], 1),
        np.concatenate([part.positions for part in layouts], 1),
        Rows(across, tiles, results, spans, shape.lengths),
    )


def check_prompts(config: ModelConfig, prompts: Sequence[Tokens], new_tokens: int = 0) -> None:
    for index, prompt in enumerate(prompts):
        if not len(prompt) or min(prompt) < 0 or max(prompt) >= config.vocab:
            raise InputError(f"prompt {index + 1} is empty or has a token outside the vocabulary")
        if len(prompt) + new_tokens > config.max_positions:
            raise InputError(
                f"prompt {index + 1} has {len(prompt)} tokens and asks for {new_tokens} more, but "
                f"the model's limit is {config.max_positions}; shorten it or ask for fewer"
            )


def describe_path(config: ModelConfig, path: ForwardPath) -> Json:
    """What two runs must share for their logits to be comparable bit for bit."""
    device = jax.devices()[0]
    kernels = ["int8_product", "int4_product"] * config.packed
    kernels += ["bf16_attention"] * (config.precision == BF16)
    with config.applied():
        kernels = [name for name in kernels if picks_kernel(name)]
    description = {
        "name": path,
        "revision": _BF16_REVISION if config.precision == BF16 else _REVISION,
        "backend": device.platform,
        "device": device.device_kind,
        "machine": platform.machine(),
        "jax": jax.__version__,
        "precision": config.precision,
        "packed": config.packed,
        "kernels": kernels,
        "devices": config.layout.count,
    } | describe_toolchain(device)
    return description | {"fingerprint": sha256_json(description)[:16]}
