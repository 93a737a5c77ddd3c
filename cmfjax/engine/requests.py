"""What an engine is asked, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cmfjax.engine.schemas import Constraint
from cmfjax.model.sampling import GREEDY, Sampling


@dataclass(frozen=True, eq=False)
class Request:
    ids: Sequence[int]
    max_tokens: int
    lane: str | None = None
    stop_ids: Sequence[int] = ()
    sampling: Sampling = GREEDY
    key: Sequence[int] = (0, 0)
    """A row of `sampling.row_keys`."""
    constraint: Constraint | None = None
    top_logprobs: int | None = None
    with_logits: bool = False
    scores_prompt: bool = False
    salt: str = ""
    """Only requests with the same one share a prefix."""


class Token(NamedTuple):
    number: int
    """The request's, as `Engine.submit` returned it."""
    id: int
    last: bool
    odds: list[tuple[int, float]] | None = None
    """Ids with log-probabilities: this token's, and then those of the likeliest."""
    logits: np.ndarray | None = None
    prompt_odds: list[list[tuple[int, float]]] | None = None
    """With a reply's first token: `odds` for each of the prompt's but its first."""


class Failure(NamedTuple):
    """It ends its request, and no other."""

    number: int
    error: Exception
