"""Forward paths: the fixed shapes that make a prompt's logits independent of its neighbours.

Every shape here is a function of the prompt's own length and the number of tokens asked for.
"""

import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax
import numpy as np

from cmfjax.errors import InputError
from cmfjax.files import Json, sha256_json
from cmfjax.model.config import ModelConfig

ForwardPath: TypeAlias = Literal["batched", "single"]
Tokens: TypeAlias = Sequence[int]
# Raise this with any change to the shapes below or to the forward's arithmetic.
_REVISION = 1
_PREFILL_TOKENS, _DECODE_SLOTS, _MAX_ROWS = 256, 4096, 32


def padded_length(length: int) -> int:
    """Round up to one of four sizes per octave, and to a multiple of 4."""
    step = max(1 << max((length - 1).bit_length() - 3, 0), 4)
    return max(length + -length % step, 4)


def cache_capacity(length: int, new_tokens: int) -> int:
    return max(1 << (length + new_tokens).bit_length(), 64)


def prefill_rows(length: int, path: ForwardPath) -> int:
    return 1 if path == "single" else min(max(_PREFILL_TOKENS // length, 1), _MAX_ROWS)


def decode_rows(capacity: int, path: ForwardPath) -> int:
    return 1 if path == "single" else min(max(_DECODE_SLOTS // capacity, 1), _MAX_ROWS)


@dataclass(frozen=True)
class Batch:
    indices: list[int]
    """Which prompts fill the first rows. The other rows are padding."""
    tokens: np.ndarray
    lengths: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        rows, length = self.tokens.shape
        return np.tile(np.arange(length, dtype=np.int32), (rows, 1))


def batches(prompts: dict[int, Tokens], path: ForwardPath) -> Iterator[Batch]:
    """Right-padded batches that cover `prompts`, shortest first."""
    buckets = defaultdict(list)
    for index, prompt in prompts.items():
        buckets[padded_length(len(prompt))].append(index)
    for length, members in sorted(buckets.items()):
        rows = prefill_rows(length, path)
        for start in range(0, len(members), rows):
            chosen = members[start : start + rows]
            batch = Batch(chosen, np.zeros((rows, length), np.int32), np.zeros(rows, np.int32))
            for row, index in enumerate(chosen):
                batch.tokens[row, : len(prompts[index])] = prompts[index]
                batch.lengths[row] = len(prompts[index])
            yield batch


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
