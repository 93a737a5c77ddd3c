"""A prompt's words and letter runs as hashed features. Stored heads depend on every detail here."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from scipy import sparse

_LETTER_RUNS = (2, 3, 4, 5)


@lru_cache(1 << 12)
def _hashes_of_word(word: str) -> frozenset[int]:
    word = f" {word} "
    runs = (word[at : at + size] for size in _LETTER_RUNS for at in range(len(word) - size + 1))
    return frozenset(zlib.crc32(piece.encode()) for piece in (word, *runs))


def _buckets(text: str, buckets: int) -> list[int]:
    words = re.findall(r"\w+|[^\w\s]", unicodedata.normalize("NFKC", text).casefold())
    pairs = {zlib.crc32(f"{first}\t{second}".encode()) for first, second in pairwise(words)}
    return sorted({found % buckets for found in pairs.union(*map(_hashes_of_word, {*words}))})


def spelling_features(texts: Sequence[str], buckets: int) -> sparse.csr_array:
    """`[len(texts), buckets]`: 1 where a text has a piece that hashes to the bucket."""
    found = [_buckets(text, buckets) for text in texts]
    indices = np.fromiter((bucket for listed in found for bucket in listed), np.int32)
    starts = np.cumsum([0, *map(len, found)])
    return sparse.csr_array(
        (np.ones(len(indices), np.float32), indices, starts), (len(texts), buckets)
    )


def weigh(spelling: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray]:
    """Rows of unit length in which rare pieces count for more, and each bucket's rarity."""
    # A new prompt's own pieces must weigh as an example's do, or it would seem stranger than one.
    holders = np.maximum(spelling.sum(0), 1)
    rarity = (np.log((1 + spelling.shape[0]) / (1 + holders)) + 1).astype(np.float32)
    weighted = spelling @ sparse.diags_array(rarity)
    return sparse.diags_array(1 / np.sqrt(weighted.power(2).sum(1) + 1e-12)) @ weighted, rarity
