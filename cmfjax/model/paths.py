"""Forward paths: the fixed shapes that make a prompt's logits independent of its neighbours.

Every shape here is a function of the prompt's own length and the number of tokens asked for.
"""

import platform
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.errors import InputError
from cmfjax.files import Json, sha256_json
from cmfjax.model.config import ModelConfig
from cmfjax.model.forward import Rows

ForwardPath: TypeAlias = Literal["batched", "single"]
Tokens: TypeAlias = Sequence[int]
# Raise this with any change to the shapes below or to the forward's arithmetic.
_REVISION = 1
_PREFILL_TOKENS, _DECODE_SLOTS, _MAX_ROWS = 384, 4096, 32
# Prompts up to each of these lengths share a prefill. The first only sets the rows of the second.
_SHARED_LENGTHS = (12, 32, 48, 64, 96, 128)


def padded_length(length: int) -> int:
    """Round up to one of four sizes per octave, and to a multiple of 4."""
    step = max(1 << max((length - 1).bit_length() - 3, 0), 4)
    return max(length + -length % step, 4)


def cache_capacity(length: int, new_tokens: int) -> int:
    return max(1 << (length + new_tokens).bit_length(), 64)


def decode_rows(capacity: int, path: ForwardPath) -> int:
    return 1 if path == "single" else min(max(_DECODE_SLOTS // capacity, 1), _MAX_ROWS)


class PrefillShape(NamedTuple):
    tokens: int
    """The rows of every linear layer."""
    rows: int
    length: int
    """With `rows`, the shape of attention, where padding costs little."""


def prefill_shape(length: int, path: ForwardPath) -> PrefillShape:
    if path == "single" or length > _SHARED_LENGTHS[-1]:
        return PrefillShape(padded_length(length), 1, padded_length(length))
    shorter, padded = next(pair for pair in pairwise(_SHARED_LENGTHS) if length <= pair[1])
    return PrefillShape(_PREFILL_TOKENS, _PREFILL_TOKENS // shorter, padded)


@dataclass(frozen=True)
class Batch:
    """Prompts laid end to end, so that the linear layers see almost no padding.

    A prefix that several prompts share is stored once. Its values are the same bits in each of
    them, so sharing it changes no result.
    """

    indices: list[int]
    """Which prompts fill the first rows. The other rows are padding."""
    lengths: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    """`[1, N]`, like `tokens`."""
    rows: Rows


def batches(prompts: dict[int, Tokens], path: ForwardPath) -> Iterator[Batch]:
    """Batches that cover `prompts`, shortest shapes first."""
    buckets = defaultdict(list)
    for index, prompt in prompts.items():
        buckets[prefill_shape(len(prompt), path)].append(index)
    for shape in sorted(buckets, key=lambda shape: shape.length):
        waiting = deque(sorted(buckets[shape], key=lambda index: list(prompts[index])))
        while waiting:
            yield _fill(shape, prompts, waiting)


def _fill(shape: PrefillShape, prompts: dict[int, Tokens], waiting: deque[int]) -> Batch:
    """Take prompts off `waiting` while they fit. It is sorted, so like prefixes are adjacent."""
    tokens, positions, slots = np.zeros((3, shape.tokens), np.int32)
    members, lengths = (
        np.zeros((shape.rows, shape.length), np.int32),
        np.zeros(shape.rows, np.int32),
    )
    indices: list[int] = []
    previous: Tokens = ()
    used = 0
    while waiting and (row := len(indices)) < shape.rows:
        prompt = prompts[waiting[0]]
        pairs = zip(prompt, previous, strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        own = np.arange(shared, len(prompt))
        if used + len(own) > shape.tokens:
            break
        places = used + np.arange(len(own))
        tokens[places], positions[places], slots[places] = (
            prompt[shared:],
            own,
            row * shape.length + own,
        )
        members[row, :shared], members[row, own] = members[row - 1, :shared], places
        # Padding repeats the row's own last token, so that no neighbour's NaN can reach it.
        members[row, len(prompt) :], lengths[row] = members[row, len(prompt) - 1], len(prompt)
        indices.append(waiting.popleft())
        previous, used = prompt, used + len(own)
    return Batch(
        indices,
        lengths,
        tokens[None],
        positions[None],
        Rows(jnp.asarray(members), jnp.asarray(slots)),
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
    description = {
        "name": path,
        "revision": _REVISION,
        "backend": device.platform,
        "device": device.device_kind,
        "machine": platform.machine(),
        "jax": jax.__version__,
        "precision": config.precision,
        "packed": config.packed,
    }
    return description | {"fingerprint": sha256_json(description)[:16]}
