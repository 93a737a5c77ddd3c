"""Comparing prompts by their spelling alone."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy import sparse

from cmfjax.data.rows import Row, normalise

_BLOCK = 512


def _incidence(rows: Sequence[Row], pieces: Callable[[str], Iterable[str]]) -> sparse.csr_array:
    """`[rows, pieces]`: 1 where a prompt has the piece."""
    columns: dict[str, int] = {}
    found = [
        [
            columns.setdefault(piece, len(columns))
            for piece in dict.fromkeys(pieces(normalise(r.prompt)))
        ]
        for r in rows
    ]
    starts = np.cumsum([0, *map(len, found)])
    indices = np.fromiter((column for listed in found for column in listed), np.int64)
    return sparse.csr_array((np.ones(len(indices)), indices, starts), (len(rows), len(columns) + 1))


def _trigrams(text: str) -> Iterable[str]:
    return (f" {text} "[start : start + 3] for start in range(len(text)))


def nearest(known: Sequence[Row], rows: Sequence[Row]) -> list[Row]:
    """For each of `rows`, the closest of `known`, by the cosine of weighted letter trigrams."""
    matrix = _incidence([*known, *rows], _trigrams)
    rarity = np.log((1 + len(known)) / (1 + matrix[: len(known)].sum(0))) + 1
    matrix = matrix @ sparse.diags_array(rarity)
    lengths = np.sqrt(matrix.power(2).sum(1)).clip(min=1)
    stored = (sparse.diags_array(1 / lengths) @ matrix)[: len(known)]
    blocks = (
        matrix[start : start + _BLOCK] for start in range(len(known), matrix.shape[0], _BLOCK)
    )
    return [known[i] for block in blocks for i in (block @ stored.T).toarray().argmax(1)]
