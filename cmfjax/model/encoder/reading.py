"""Reading texts with an encoder, in a few fixed shapes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from tokenizers import Tokenizer

from cmfjax._io.progress import Progress, silent
from cmfjax._numeric.streams import overlapped
from cmfjax.errors import FormatError
from cmfjax.model.encoder.network import Encoder, embed_windows, window_weights
from cmfjax.model.encoder.stored import StoredEncoder

_NARROWEST = 16
_BULK_TOKENS, _ACCELERATOR_TOKENS = 256, 1024


def parse_tokenizer(stored: bytes) -> Tokenizer:
    """One that cuts and pads nothing, and to which a user's `[SEP]` is only text."""
    try:
        tokenizer = Tokenizer.from_buffer(stored)
    except ValueError as error:
        raise FormatError(f"the encoder's tokenizer cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


@dataclass(frozen=True)
class Words:
    """From a text to its ids. Two loads of one file compare equal, so `jit` traces them once."""

    stored: bytes = field(repr=False)
    lowercase: bool
    tokenizer: Tokenizer = field(compare=False)

    def __call__(self, text: str) -> list[int]:
        text = text.lower() if self.lowercase else text
        return self.tokenizer.encode(text, add_special_tokens=False).ids


@dataclass(frozen=True, eq=False)
class Reader:
    """A window's shape follows from its own length, so no vector depends on the other texts."""

    encoder: Encoder
    words: Words
    step_tokens: int
    """The tokens of one call. More serve many texts better, and make one text wait longer."""

    @classmethod
    def of(cls, stored: StoredEncoder, precision: str = "highest", bulk: bool = False) -> "Reader":
        on_a_cpu = _BULK_TOKENS if bulk else _NARROWEST
        step_tokens = on_a_cpu if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
        words = Words(
            stored.tokenizer, stored.settings["lowercase"], parse_tokenizer(stored.tokenizer)
        )
        return cls(stored.load(precision), words, step_tokens)

    def encode(self, text: str) -> list[int]:
        return self.words(text)

    def width_for(self, tokens: int) -> int:
        """A power of two, less the two marks."""
        return min(max(1 << (tokens + 1).bit_length(), _NARROWEST) - 2, self.encoder.room)

    def read(self, texts: Sequence[str], progress: Progress = silent) -> np.ndarray:
        """φ `[len(texts), 2 * D]`, as `embed` gives it. A text with no tokens has zeros."""
        room, by_width = self.encoder.room, defaultdict(list)
        for row, ids in enumerate(map(self.encode, texts)):
            for place, start in enumerate(range(0, len(ids), room)):
                window = ids[start : start + room]
                by_width[self.width_for(len(window))].append((row, place, window))
        # The widest first, so that a text's windows are added in their own order.
        steps = [
            (width, windows[start : start + self._rows(width)])
            for width, windows in sorted(by_width.items(), reverse=True)
            for start in range(0, len(windows), self._rows(width))
        ]
        found = overlapped(lambda step: self._run(step[0], [ids for *_, ids in step[1]]), steps)
        sums = np.zeros((len(texts), 2, size := self.encoder.words.shape[1]))
        for done, ((_, windows), vectors) in enumerate(zip(steps, found, strict=True), 1):
            for (row, place, ids), vector in zip(windows, np.asarray(vectors), strict=False):
                sums[row] += window_weights(len(ids), place) * vector
            progress("Reading with the encoder", done, len(steps))
        lengths = 2**0.5 * np.linalg.norm(sums, axis=2, keepdims=True)
        return (sums / np.where(lengths == 0, 1, lengths)).astype(np.float32).reshape(-1, 2 * size)

    def _rows(self, width: int) -> int:
        return max(self.step_tokens // (width + 2), 1)

    def _run(self, width: int, windows: Sequence[Sequence[int]]) -> jax.Array:
        return embed_windows(self.encoder, *padded(windows, self._rows(width), width))


def padded(texts: Sequence[Sequence[int]], rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens `[rows, width]`, and their lengths."""
    tokens, lengths = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32)
    for row, ids in enumerate(texts):
        tokens[row, : len(ids)], lengths[row] = ids, len(ids)
    return tokens, lengths
