"""A skill's schema inside a caller's compiled loop, which asks the host at each token."""

from dataclasses import dataclass, field

import jax
import numpy as np

from cmfjax.engine.schemas import Constraint
from cmfjax.model import Model, ModelConfig
from cmfjax.model.chat.frame import Frame
from cmfjax.model.padded import Padded

_REMEMBERED = 1024


@dataclass(frozen=True)
class Held:
    """The tokens that may come next in each row, for `continue_padded`."""

    config: ModelConfig
    frame: Frame
    before: int
    after: int
    """How many tokens of frame stand on each side of a message."""
    _recent: dict[tuple[int, bytes], Constraint] = field(default_factory=dict, compare=False)
    """Saves reading each reply again from its start. No result depends on it."""

    @classmethod
    def of(cls, model: Model, before: int, after: int) -> "Held | None":
        if not (model.frame.habits and model.frame.habits.schema):
            return None
        return cls(model.config, model.frame, before, after)

    def __call__(self, sequences: Padded, prompts: jax.Array) -> jax.Array:
        shape = jax.ShapeDtypeStruct((prompts.shape[0], self.config.vocab), bool)
        return jax.pure_callback(self._rows, shape, *sequences, prompts, vmap_method="sequential")

    def _rows(self, *arrays: jax.Array) -> np.ndarray:
        rows = zip(*map(np.asarray, arrays), strict=True)
        return np.stack([self._row(ids[:length], int(prompt)) for ids, length, prompt in rows])

    def _row(self, ids: np.ndarray, prompt: int) -> np.ndarray:
        anything = np.ones(self.config.vocab, bool)
        if not len(ids):
            return anything
        constraint, unread = self._recent.pop((prompt, ids[:-1].tobytes()), None), ids[-1:]
        if constraint is None:
            text = self.frame.decode(ids[self.before : prompt - self.after].tolist())
            constraint, unread = Constraint.of(self, text), ids[prompt:]
        if constraint is None:
            return anything
        for token in unread.tolist():
            constraint.consume(token)
        allowed = constraint.allowed()
        if len(self._recent) >= _REMEMBERED:
            self._recent.clear()
        self._recent[prompt, ids.tobytes()] = constraint
        return allowed
