"""What a label skill needs to find a request inside an e-mail."""

from collections.abc import Callable, Sequence

import numpy as np

from cmfjax.data import Row, builtin
from cmfjax.data.passages import FEWEST_OF_A_LETTER, passages
from cmfjax.data.rows import shuffled

_MOST_GENERAL, _RIDGE = 600, 0.002


def takes_single_requests(rows: Sequence[Row]) -> bool:
    """A skill that learned whole documents must not be given one sentence of them."""
    return sum(len(passages(row.prompt)) >= FEWEST_OF_A_LETTER for row in rows) < len(rows) / 2


def fit_asking(general: Sequence[Row], read: Callable[[list[str]], np.ndarray]) -> np.ndarray:
    """A direction in φ and an offset, positive for a sentence that asks for something itself."""
    sides = (
        (builtin.instructions(), 1),
        (shuffled(general)[:_MOST_GENERAL], 1),
        ([*builtin.courtesies(), *builtin.chit_chat()], -1),
        (builtin.courtesies(), -1),
    )
    moments, products = [], []
    for rows, sign in sides:
        x = np.pad(read([row.prompt for row in rows]), ((0, 0), (0, 1)), constant_values=1)
        moments.append(x.T @ x / len(x))
        products.append(sign * x.mean(0))
    return np.linalg.solve(sum(moments) + _RIDGE * np.eye(len(products[0])), sum(products))
