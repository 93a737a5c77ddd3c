"""Decoding one sequence outside its batch, with a guess at its next tokens.

Reading the weights is most of a step's cost, so a few more tokens are nearly free. They are copied
from earlier in the sequence, and each right guess saves a step. No guess changes any logit.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cmfjax.model.decode.paths import Tokens
from cmfjax.model.decode.trials import extend
from cmfjax.model.loading import Model
from cmfjax.model.nn.forward import readout

TOKENS_A_STEP, _LONGEST_MATCH = 8, 3


def draft(ids: Tokens, count: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest ending of `ids` that has one."""
    known = np.array(ids)
    ends = np.flatnonzero(known[:-1] == known[-1])
    for back in range(1, min(_LONGEST_MATCH, len(ids))):
        longer = ends[(ends >= back) & (known[ends - back] == known[-1 - back])]
        if not longer.size:
            break
        ends = longer
    # Repeated, since a match near the end means that the text is going round.
    return np.resize(known[ends[-1] + 1 :], count).tolist() if ends.size else []


@dataclass
class LoneSequence:
    cache: Any
    _ahead: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """Tokens that have been run already, with the logits that follow each."""

    def step(self, model: Model, ids: Tokens) -> np.ndarray:
        """The logits after `ids`, which are one token longer than at the last step."""
        if not self._ahead or self._ahead[0][0] != ids[-1]:
            self.run(model, [ids[-1], *draft(ids, TOKENS_A_STEP - 1)], len(ids) - 1)
        return self._ahead.pop(0)[1]

    def run(self, model: Model, tokens: Tokens, start: int) -> np.ndarray:
        output = extend(model, self.cache, tokens, start, TOKENS_A_STEP)
        logits = np.asarray(readout(model.config, model.weights, output.hidden))[0]
        self.cache, self._ahead = output.cache, [*zip(tokens, logits, strict=False)]
        return logits
