"""Kernel ridge regression, whose held-out scores come in closed form."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from cmfjax._numeric.integers import ceil_div

# One solve holds this many rows squared, which is 1 GiB. More rows average several solves.
MOST_ROWS, _BLOCK = 16_384, 1024
_COMMON = 0.02


class Balance(NamedTuple):
    spelling: float
    """Its share of the kernel. Meaning has the rest."""
    ridge: float


@dataclass(frozen=True)
class Points:
    meaning: np.ndarray
    spelling: sparse.csr_array
    """Both have rows of unit length."""
    sharpness: float

    def __getitem__(self, rows: np.ndarray) -> "Points":
        return Points(self.meaning[rows], self.spelling[rows], self.sharpness)

    def nearness(self, cosines: np.ndarray) -> np.ndarray:
        return np.exp(np.float32(self.sharpness) * (cosines - 1))

    def kernel(self, spelling: float) -> np.ndarray:
        """Its upper triangle, at least."""
        # Pieces that many rows have would make a sparse product slower than a dense one.
        is_common = (self.spelling > 0).sum(0) > _COMMON * len(self.meaning)
        common, rare = self.spelling[:, is_common].toarray(), self.spelling[:, ~is_common]
        kernel = np.zeros((len(common), len(common)), np.float32)
        for start in range(0, len(kernel), _BLOCK):
            rows, later = slice(start, start + _BLOCK), slice(start, None)
            alike = common[rows] @ common[later].T + (rare[rows] @ rare[later].T).toarray()
            near = self.nearness(self.meaning[rows] @ self.meaning[later].T)
            kernel[rows, later] = spelling * alike + (1 - spelling) * near
        return kernel


class Solution(NamedTuple):
    weights: np.ndarray
    lexicon: np.ndarray
    held_out: np.ndarray
    """Each row's scores, had its whole group been left out."""


def solve(points: Points, targets: np.ndarray, groups: np.ndarray, balance: Balance) -> Solution:
    """`groups` are numbered from 0, in an order that says nothing of their labels."""
    parts = ceil_div(len(targets), MOST_ROWS)
    dual, misses = np.zeros((2, *targets.shape), np.float32)
    for part in range(parts):
        rows = np.flatnonzero(groups % parts == part)
        kernel = points[rows].kernel(balance.spelling)
        dual[rows], misses[rows] = _solve(kernel, targets[rows], groups[rows], balance.ridge)
    weights = (1 - balance.spelling) / parts * dual
    lexicon = balance.spelling / parts * (points.spelling.T @ dual)
    if parts == 1:
        return Solution(weights, lexicon, targets - misses)
    blocks = np.array_split(points.meaning, ceil_div(len(targets), _BLOCK))
    scores = np.concatenate([points.nearness(x @ points.meaning.T) @ weights for x in blocks])
    # A row's own part gave it `targets - ridge * dual`, and the other parts never saw it.
    unseen = (balance.ridge * dual - misses) / parts
    return Solution(weights, lexicon, scores + points.spelling @ lexicon + unseen)


def _solve(
    kernel: np.ndarray, targets: np.ndarray, groups: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """The dual weights, and each row's error without its group. It overwrites `kernel`."""
    kernel[np.diag_indices_from(kernel)] += ridge
    factor = linalg.cholesky(kernel.T, lower=True, overwrite_a=True, check_finite=False)
    root = linalg.lapack.strtri(factor, lower=True, overwrite_c=True)[0].T
    dual = root @ (root.T @ targets)
    misses = dual / np.einsum("ij,ij->i", root, root)[:, None]
    for group in np.flatnonzero(np.bincount(groups) > 1):
        rows = np.flatnonzero(groups == group)
        misses[rows] = np.linalg.solve(root[rows] @ root[rows].T, dual[rows])
    return dual, misses
