"""Following a score on held-out rows: which state to keep, and when to stop."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax import hosts
from cmfjax.files import Json, read_json, write_json
from cmfjax.model import Model
from cmfjax.model.inspect.teacher_forcing import row_batches, score_tokens
from cmfjax.model.nn.forward import readout
from cmfjax.model.nn.weights import Weights
from cmfjax.overlap import overlapped
from cmfjax.packing import Example, pack, window_for
from cmfjax.skills.activations import Frozen, freeze, top_layers
from cmfjax.skills.tuning.methods import Method, Params
from cmfjax.training import restore_checkpoint, save_checkpoint

_POINTS = "points.json"
_PATIENCE = 2
# A lower loss with no better score counts as progress only beyond this ratio.
_LOSS_RATIO = 0.97


class Point(NamedTuple):
    step: int
    score: float
    """The share of examples in which every reply token is the top one, as greedy decoding needs."""
    loss: float


class Watch:
    """Scores states on the calibration rows, and keeps a copy of the best."""

    def __init__(
        self,
        backbone: Model,
        method: Method,
        first_layer: int,
        examples: Sequence[Example],
        by_loss: bool,
    ) -> None:
        self.backbone, self.method, self.first_layer = backbone, method, first_layer
        self.examples, self.by_loss = examples, by_loss
        self.points: list[Point] = []
        self.params: Params | None = None

    def score(self, step: int, params: Params) -> None:
        if not self.examples:
            return
        self.points.append(self._measure(step, self.method.overlay(self.backbone.weights, params)))
        if best(self.points, self.by_loss).step == step:
            # The next step donates these buffers.
            self.params = jax.tree.map(jnp.copy, params)

    def describe(self) -> str:
        if not self.points:
            return ""
        last = self.points[-1]
        return ", calibration " + (
            f"loss {last.loss:.3f}" if self.by_loss else f"score {last.score:.3f}"
        )

    def summarise(self, steps: int) -> Json:
        return {
            "calibration": [point._asdict() for point in self.points],
            "calibration_rows": len(self.examples),
            "kept_step": best(self.points, self.by_loss).step if self.points else steps,
        }

    def save(self, folder: Path) -> None:
        with hosts.together():
            if hosts.is_leader():
                shutil.rmtree(folder, ignore_errors=True)
        if self.params:
            save_checkpoint(folder, self.params)
        if self.params and hosts.is_leader():
            write_json(folder / _POINTS, self.points)

    def restore(self, folder: Path, like: Params) -> None:
        if folder.exists():
            self.params = restore_checkpoint(folder, like)
            self.points = [Point(*values) for values in read_json(folder / _POINTS)]

    @cached_property
    def _frozen(self) -> tuple[Frozen, np.ndarray]:
        """The rows as they enter the first trained layer, and the example of each label."""
        window = window_for(self.examples)
        rows = freeze(self.backbone, self.examples, window, self.first_layer)
        return rows, pack(self.examples, window).label_owners

    def _measure(self, step: int, weights: Weights) -> Point:
        config, (frozen, owners) = self.backbone.config, self._frozen

        def score(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = frozen.take(indices)
            hidden = top_layers(config, self.first_layer, weights, rows.inputs, rows.flat_slots)
            logits = readout(config, weights, hidden.reshape(*rows.labels.shape, -1))
            return config.layout.fetch(score_tokens(logits, rows.labels))

        scored = overlapped(score, row_batches(config, *frozen.inputs.positions.shape))
        nll, hit = (np.concatenate(x)[: len(frozen)] for x in zip(*scored, strict=True))
        labelled = owners >= 0
        misses = np.bincount(owners[labelled], ~hit[labelled])
        return Point(step, float((misses == 0).mean()), float(nll[labelled].mean()))


def best(points: Sequence[Point], by_loss: bool) -> Point:
    """Free text has many right wordings, so it goes `by_loss`."""
    return max(points, key=lambda point: (0 if by_loss else point.score, -point.loss))


def has_stalled(points: Sequence[Point], by_loss: bool) -> bool:
    earlier, recent = points[:-_PATIENCE], points[-_PATIENCE:]
    if not earlier:
        return False
    score, loss = max(p.score for p in earlier), min(p.loss for p in earlier)
    better_score = not by_loss and any(point.score > score for point in recent)
    better_loss = score < 1 and any(point.loss < _LOSS_RATIO * loss for point in recent)
    return not (better_score or better_loss)
