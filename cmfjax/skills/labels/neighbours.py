"""The prompts that a label head remembers, to tell its own requests from neighbouring topics."""

from dataclasses import dataclass

import numpy as np

from cmfjax.routing.labels.head import NEIGHBOURS
from cmfjax.skills.labels.discriminants import directions

# Every answer reads them all.
_MOST_EXAMPLES, _MOST_NEAR_MISSES = 4096, 2048


@dataclass(frozen=True)
class Remembered:
    rows: np.ndarray
    """Which of the fitted states are kept as examples."""
    examples: np.ndarray
    near_misses: np.ndarray

    @classmethod
    def of(cls, states: np.ndarray, near_misses: np.ndarray) -> "Remembered":
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(states))[:_MOST_EXAMPLES]
        return cls(rows, states[rows], rng.permutation(near_misses)[:_MOST_NEAR_MISSES])

    def familiarity(
        self, parts: dict[str, np.ndarray], states: np.ndarray, kept: np.ndarray
    ) -> np.ndarray:
        """Nearness to the examples among the rows `kept`, less that to the near misses."""
        own, asked = self.examples[np.isin(self.rows, kept)], directions(parts, states)
        near, far = (
            np.sort(asked @ directions(parts, known).T)[:, -NEIGHBOURS:].mean(1)
            if len(known)
            else np.zeros(len(asked))
            for known in (own, self.near_misses)
        )
        return near - far

    def tensors(self, parts: dict[str, np.ndarray], weight: float) -> dict[str, np.ndarray]:
        named = {"examples": self.examples, "near_misses": self.near_misses}
        return {name: weight * directions(parts, s) for name, s in named.items() if len(s)}
