"""A prompt's words and letter runs as hashed features. Stored heads depend on every detail here."""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

_LETTER_RUNS = (2, 3, 4, 5)


def _pieces(text: str) -> Iterator[str]:
    words = re.findall(r"\w+|[^\w\s]", unicodedata.normalize("NFKC", text).casefold())
    yield from (f"{first}\t{second}" for first, second in pairwise(words))
    for word in (f" {word} " for word in words):
        yield word
        for size in _LETTER_RUNS:
            yield from (word[start : start + size] for start in range(len(word) - size + 1))


def spelling_features(texts: Sequence[str], buckets: int) -> sparse.csr_array:
    """`[len(texts), buckets]`: 1 where a text has a piece that hashes to the bucket."""
    found = [sorted({zlib.crc32(piece.encode()) % buckets for piece in _pieces(t)}) for t in texts]
    indices = np.fromiter((bucket for listed in found for bucket in listed), np.int32)
    starts = np.cumsum([0, *map(len, found)])
    return sparse.csr_array(
        (np.ones(len(indices), np.float32), indices, starts), (len(texts), buckets)
    )
