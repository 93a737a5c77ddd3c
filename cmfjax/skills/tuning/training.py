"""Training a skill under the guard."""

import math
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cmfjax._io import hosts
from cmfjax._io.files import Json
from cmfjax._io.progress import Progress, Task, silent
from cmfjax.errors import InputError
from cmfjax.model import Model
from cmfjax.model.packing import Example, window_for
from cmfjax.replay import loop
from cmfjax.skills.activations import Frozen, backbone_output, freeze
from cmfjax.skills.tuning.calibration import Watch, has_stalled
from cmfjax.skills.tuning.forms import FfnForm, Form, LoraForm, Params
from cmfjax.skills.tuning.step import Lesson, StepLog, make_anchors, placed, train_step
from cmfjax.training import Bounds, Guard, GuardState, restore_checkpoint, save_checkpoint

TAPE = "digests.json"
CHECKPOINT_EVERY = 100
WATCHED: Json = {"patience": 5, "warn": False}
"""For a guard whose refusals we report ourselves. JAX caches no program that has a callback."""
_CURVES = ("task_loss", "retention_loss", "retention", "drift", "reason", "scale")


@dataclass(frozen=True)
class Recipe:
    layers: range
    steps: int
    learning_rate: float
    batch_size: int
    retention_batch_size: int
    retention_weight: float
    bounds: Bounds
    check_every: int
    seed: int
    rank: int | None = None
    """Of a LoRA skill. None trains whole FFNs."""
    score_every: int = 0
    """Steps between scores on the calibration rows; 0 for only at the end."""
    by_loss: bool = False
    stop_early: bool = False

    @property
    def form(self) -> Form:
        return FfnForm() if self.rank is None else LoraForm(self.rank)


@dataclass(frozen=True)
class Trained:
    params: Params
    """Of the states that the canaries accepted: the best on the calibration rows, or the last."""
    log: Json
    """Curves by step, the count of refusals, and `failure`: why the run stopped early, or None."""


def train_skill(
    backbone: Model,
    task: Sequence[Example],
    general: Sequence[Example],
    anchors: Sequence[Example],
    recipe: Recipe,
    checkpoints: Path | None = None,
    progress: Progress = silent,
    *,
    replayable: bool = False,
    calibration: Sequence[Example] = (),
    max_seconds: float = math.inf,
) -> Trained:
    """Learn `task` while staying close to the backbone on `general`; `anchors` judge the result.

    With `checkpoints`, a run that was interrupted continues from its newest checkpoint.
    `replayable` keeps every checkpoint there, with digests of the state after each step.
    `calibration` chooses the state to keep. `max_seconds` counts from this call's first step.
    """
    lesson, guard = prepare(backbone, task, general, anchors, recipe, progress)
    saved = _saved_steps(checkpoints) if checkpoints else []
    step = max(saved, default=0)
    state, curves = _state_at(step, backbone, guard, recipe, checkpoints)
    tape = checkpoints / TAPE if checkpoints and replayable else None
    earlier = loop.Tape.load(tape) if tape and step else None
    recorder = loop.Recorder(earlier, step, ignore=["dropped"])
    if tape and not step:
        tape.parent.mkdir(exist_ok=True)
        recorder.add(state)

    watch = Watch(backbone, recipe.form, calibration, recipe.by_loss)
    if checkpoints and step:
        watch.restore(checkpoints / f"best-{step:08}", state.params)
    deadline, stopped = time.monotonic() + max_seconds, None

    while step < recipe.steps and not (state.halted or stopped):
        # The host looks only after a check, and steps in between are queued without waiting.
        end = min(step + recipe.check_every - step % recipe.check_every, recipe.steps)
        logs = []
        for _ in range(step, end):
            state, log = train_step(lesson, guard, state)
            logs.append(log)
            if tape:
                recorder.add(state)
        curves[step:end] = [_curve_values(log) for log in jax.device_get(logs)]
        if end < recipe.steps and hosts.from_leader(time.monotonic() > deadline):
            stopped = "the time was spent"
        if stopped or end == recipe.steps or (recipe.score_every and end % recipe.score_every == 0):
            watch.score(end, state.accepted.params)
        if end < recipe.steps and recipe.stop_early and has_stalled(watch.points, recipe.by_loss):
            stopped = "the calibration score no longer improved"
        if checkpoints and not stopped and step // CHECKPOINT_EVERY < end // CHECKPOINT_EVERY:
            # The tape goes first, so that it reaches at least as far as any checkpoint.
            if tape and hosts.is_leader():
                recorder.tape().save(tape)
            _save(checkpoints, end, (state, curves), watch, keep_older=replayable)
        loss, step = np.mean(curves[step:end, 0]), end
        refused = f", {refusals} refused" if (refusals := int(state.refusals)) else ""
        detail = f"loss {loss:.3f}{watch.describe()}{refused}"
        progress(Task("Training", detail), step, recipe.steps)
    if tape and hosts.is_leader():
        recorder.tape().save(tape)
    kept = backbone.config.layout.whole(watch.params or state.accepted.params)
    log = _summarise(guard, state, curves[:step]) | watch.summarise(step) | {"stopped": stopped}
    return Trained(recipe.form.as_loaded(kept), log)


def replay_skill_training(
    backbone: Model,
    task: Sequence[Example],
    general: Sequence[Example],
    anchors: Sequence[Example],
    recipe: Recipe,
    checkpoints: Path,
    from_step: int = 0,
    progress: Progress = silent,
) -> loop.Verdict:
    """Repeat a `replayable` training, and compare the state after every step."""
    if from_step not in (starts := [0, *_saved_steps(checkpoints)]):
        raise InputError(f"there is no checkpoint at step {from_step}; choose from {starts}")
    tape = loop.Tape.load(checkpoints / TAPE)
    lesson, guard = prepare(backbone, task, general, anchors, recipe, progress)
    state, _ = _state_at(from_step, backbone, guard, recipe, checkpoints)

    def steps() -> Iterator[None]:
        for done in range(from_step, tape.steps):
            progress("Replaying", done + 1, tape.steps)
            yield  # the step draws its own batch

    def step(state: GuardState, _: None) -> GuardState:
        return train_step(lesson, guard, state)[0]

    # Tapes beside earlier checkpoints lack `dropped`, and hold `worst` in another form.
    return loop.verify(step, state, steps(), tape, from_step, ignore=["worst", "dropped"])


def prepare(
    backbone: Model,
    task: Sequence[Example],
    general: Sequence[Example],
    anchors: Sequence[Example],
    recipe: Recipe,
    progress: Progress = silent,
) -> tuple[Lesson, Guard]:
    first = recipe.layers.start
    # Packing keeps neighbours together, so a file sorted by label is shuffled first.
    order = np.random.default_rng(recipe.seed).permutation(len(task))
    seen = [task[index] for index in order[: recipe.steps * recipe.batch_size]]
    task_rows = freeze(backbone, seen, window_for(seen), first, progress)
    general_rows = freeze(backbone, general, window_for(general), first, progress)

    def rows_holding(wanted: int, examples: int, rows: Frozen) -> int:
        return max(round(wanted * len(rows) / examples), 1)

    # Placed once, or every step would copy them to each device.
    layout = backbone.config.layout
    weights = layout.place(backbone.weights)
    lesson = Lesson(
        config=backbone.config,
        form=recipe.form,
        task_rows=rows_holding(recipe.batch_size, len(seen), task_rows),
        general_rows=rows_holding(recipe.retention_batch_size, len(general), general_rows),
        weights=weights,
        task=layout.whole(task_rows),
        general=layout.whole(general_rows),
        general_targets=layout.whole(backbone_output(backbone, first, general_rows)),
        retention_weight=recipe.retention_weight,
        steps=jnp.int32(recipe.steps),
        key=jax.random.key(recipe.seed),
    )
    anchor_rows = freeze(backbone, anchors, window_for(anchors), first)
    held_out = make_anchors(backbone.config, recipe.form, weights, layout.whole(anchor_rows))
    optimizer = _optimizer(recipe)
    return lesson, Guard(optimizer, held_out, recipe.bounds, recipe.check_every, **WATCHED)


def _optimizer(recipe: Recipe) -> optax.GradientTransformation:
    peak, warmup = recipe.learning_rate, min(math.ceil(recipe.steps / 10), 20)
    schedule = optax.warmup_cosine_decay_schedule(
        peak / warmup, peak, warmup, max(recipe.steps, warmup + 1), peak / 50
    )
    update = optax.chain(recipe.form.direction(), optax.scale_by_learning_rate(schedule))
    return optax.chain(optax.clip_by_global_norm(1.0), update)


def _curve_values(log: StepLog) -> list[jax.Array]:
    verdict = log.guard.verdict
    measured = [verdict.retention, verdict.drift, verdict.reason]
    return [log.task_loss, log.retention_loss, *measured, log.guard.scale]


def _saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name[-8:]) for path in folder.glob("step-" + "[0-9]" * 8))


def _state_at(
    step: int, backbone: Model, guard: Guard, recipe: Recipe, checkpoints: Path | None
) -> tuple[GuardState, np.ndarray]:
    params = recipe.form.initial(backbone.config, backbone.weights, recipe.layers, recipe.seed)
    state = jax.jit(Guard.init)(guard, params)
    curves = np.full((recipe.steps, len(_CURVES)), np.nan, np.float32)
    if checkpoints and step:
        state, curves = restore_checkpoint(checkpoints / f"step-{step:08}", (state, curves))
    return placed(backbone.config.layout, state), np.array(curves)


def _save(
    folder: Path, step: int, saved: tuple[GuardState, np.ndarray], watch: Watch, keep_older: bool
) -> None:
    older = [] if keep_older else list(folder.glob("step-*"))
    older += [path for path in folder.glob("best-*") if path.name != f"best-{step:08}"]
    watch.save(folder / f"best-{step:08}")  # first, so that no checkpoint is ever without it
    save_checkpoint(folder / f"step-{step:08}", saved)
    for path in older if hosts.is_leader() else ():
        shutil.rmtree(path, ignore_errors=True)


def _summarise(guard: Guard, state: GuardState, curves: np.ndarray) -> Json:
    named = dict(zip(_CURVES, curves.T, strict=True))
    accepted = int((np.isfinite(named["retention"]) & (named["reason"] == 0)).sum())
    failure = None
    if state.halted or not accepted:
        last = f"the last at {float(named['scale'][-1]):.3g} of the learning rate"
        failure = f"the guard refused {state.refusals} updates, {last}: {guard.explain(state)}"
    return {
        "steps": len(curves),
        "accepted_checks": accepted,
        "refusals": int(state.refusals),
        "last_refusal": guard.explain(state) if state.refusals else None,
        "failure": failure,
        "anchor_tokens": len(state.start_correct),
        "bounds": {"retention": guard.bounds.retention, "drift": guard.bounds.drift},
        "curves": {name: values.tolist() for name, values in named.items()},
    }
