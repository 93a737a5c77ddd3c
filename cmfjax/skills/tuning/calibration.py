"""Following a score on held-out rows: which state to keep, and when to stop."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cmfjax._io import hosts
from cmfjax._io.files import Json, read_json, write_json
from cmfjax.engine.scoring import score_replies
from cmfjax.model import Model
from cmfjax.model.packing import Example
from cmfjax.skills.tuning.forms import Form, Params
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
        form: Form,
        examples: Sequence[Example],
        by_loss: bool,
    ) -> None:
        self.backbone, self.form = backbone, form
        self.examples, self.by_loss = examples, by_loss
        self.points: list[Point] = []
        self.params: Params | None = None

    def score(self, step: int, params: Params) -> None:
        if not self.examples:
            return
        self.points.append(self._measure(step, params))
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

    def _measure(self, step: int, params: Params) -> Point:
        weights = self.form.overlay(self.backbone.weights, self.form.as_loaded(params))
        scores = score_replies(replace(self.backbone, weights=weights), self.examples)
        loss = (scores.loss * scores.tokens).sum() / scores.tokens.sum()
        return Point(step, float((scores.predicted == scores.tokens).mean()), float(loss))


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
