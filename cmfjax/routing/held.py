"""A skill's schema inside a caller's compiled loop, which asks the host at each token."""

from dataclasses import dataclass, field, replace

import jax
import numpy as np

from cmfjax.engine.schemas import Constraint
from cmfjax.model import Model
from cmfjax.model.padded import Padded

_REMEMBERED = 1024


@dataclass(frozen=True, eq=False)
class Held:
    """The tokens that may come next in each row, for `continue_padded`."""

    model: Model
    before: int
    after: int
    """How many tokens of frame stand on each side of a message."""
    _recent: dict[tuple[int, bytes], Constraint] = field(default_factory=dict)
    """Saves reading each reply again from its start. No result depends on it."""

    @classmethod
    def of(cls, model: Model, before: int, after: int) -> "Held | None":
        if not (model.frame.habits and model.frame.habits.schema):
            return None
        # JAX's caches keep this object, which must not keep the weights.
        return cls(replace(model, weights=None), before, after)  # type: ignore[arg-type]

    def __call__(self, sequences: Padded, prompts: jax.Array) -> jax.Array:
        shape = jax.ShapeDtypeStruct((prompts.shape[0], self.model.config.vocab), bool)
        return jax.pure_callback(self._rows, shape, *sequences, prompts, vmap_method="sequential")

    def _rows(self, *arrays: jax.Array) -> np.ndarray:
        rows = zip(*map(np.asarray, arrays), strict=True)
        return np.stack([self._row(ids[:length], int(prompt)) for ids, length, prompt in rows])

    def _row(self, ids: np.ndarray, prompt: int) -> np.ndarray:
        anything = np.ones(self.model.config.vocab, bool)
        if not len(ids):
            return anything
        constraint, unread = self._recent.pop((prompt, ids[:-1].tobytes()), None), ids[-1:]
        if constraint is None:
            text = self.model.frame.decode(ids[self.before : prompt - self.after].tolist())
            constraint, unread = Constraint.of(self.model, text), ids[prompt:]
        if constraint is None:
            return anything
        for token in unread.tolist():
            constraint.consume(token)
        allowed = constraint.allowed()
        if len(self._recent) >= _REMEMBERED:
            self._recent.clear()
        self._recent[prompt, ids.tobytes()] = constraint
        return allowed
