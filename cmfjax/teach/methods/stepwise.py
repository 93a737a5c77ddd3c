"""What the methods that train step by step share: their length, their anchors and their stages."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax._numeric.integers import ceil_div
from cmfjax.data import Row, responses
from cmfjax.data.rows import shuffled
from cmfjax.model.packing import Example
from cmfjax.skills.tuning.training import Recipe, train_skill
from cmfjax.teach.examples import general_examples, in_bare_frame, ordinary_prompts, task_examples
from cmfjax.teach.methods.method import Method
from cmfjax.teach.preflight.costs import CALIBRATION_ROWS, Demand
from cmfjax.teach.settings import Number, Positive
from cmfjax.teach.work.retraining import CHECKPOINTS, describe_training
from cmfjax.teach.work.workspace import Stage
from cmfjax.teach.workshop import Workshop
from cmfjax.training import Bounds

_MIN_STEPS, _MAX_EXAMPLES = 60, 7200
# Learning to write takes about this many tokens, however few examples hold them.
_TOKENS_TO_WRITE, _MAX_EPOCHS = 110_000, 6
_SCORES_A_RUN = 4
# A task's own log-probabilities are meant to move far, but a diverging run moves them further.
_DRIFT_WHILE_LEARNING = 60.0
_RETENTION_EPOCHS, _MAX_RETENTION_PROMPTS = 4, 448
# A step must be small beside the weights. SmolLM2's are larger than this, and Granite's a
# sixth of it.
_SIZE_FOR_USUAL_RATE = 0.125


def weight_size(file: cmf.CmfFile) -> float:
    """The root mean square of an FFN matrix in the middle layer, to two digits."""
    prefix = f"model.layers.{file.header['arch']['num_layers'] // 2}.mlp."
    name = min(n for n in file.tensors if n.startswith(prefix) and n.endswith(".up_proj.weight"))
    return float(f"{np.sqrt(np.mean(np.square(file.dequantize(name)))):.2g}")


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    steps: Positive | None = None
    epochs: Annotated[Number, Field(gt=0)] | None = None
    max_minutes: Annotated[Number, Field(gt=0)] | None = None
    layers: Positive | None = None
    learning_rate: Annotated[Number, Field(gt=0)] | None = None
    batch_size: Positive | None = None
    """Examples a step, on average, since rows are packed."""
    retention_batch_size: Positive | None = None
    """The backbone's replies in a step."""
    anchors: Positive | None = None
    """How many replies the canaries watch."""
    check_every: Positive | None = None
    """Steps between their checks."""
    retention_weight: Annotated[Number, Field(ge=0)] = 0.0
    """Of a KL term that keeps the skill near the backbone on general prompts, such as 3."""
    retention_prompts: Positive | None = None
    """How many of those to train on. By default up to 448."""
    retention_bound: Annotated[Number, Field(ge=-1, le=0)] = Bounds.retention
    """The least change in the share of the anchors' tokens that is predicted."""
    drift_bound: Annotated[Number, Field(gt=0)] | None = None
    """In nats between checks. By default 60, or 15 with retention."""


class Pace(NamedTuple):
    """The settings whose defaults depend on the method and on the data."""

    learning_rate: float
    batch_size: int
    retention_batch_size: int
    anchors: int
    check_every: int


class Stepwise(Method):
    settings: StepSettings
    rank: int | None = None
    _task: list[Example] | None = None
    """The training rows as token ids, which the preflight and the stages all need."""

    def __init__(self, settings: StepSettings, train: Sequence[Row]) -> None:
        self.settings, self._train_rows = settings, train
        self.writes = not responses.is_closed_set(train)
        usual = self._usual_pace(train)._asdict()
        self.pace = Pace(**{name: getattr(settings, name) or usual[name] for name in usual})
        drift = Bounds.drift if settings.retention_weight else _DRIFT_WHILE_LEARNING
        self._bounds = Bounds(settings.retention_bound, settings.drift_bound or drift)

    @abstractmethod
    def _usual_pace(self, train: Sequence[Row]) -> Pace: ...

    @abstractmethod
    def _layers(self, header: Json, phi_layer: int | None) -> range: ...

    def stages(self, shop: Workshop) -> dict[str, Stage]:
        return {"replies": partial(self._replies, shop), "train": partial(self._train, shop)}

    def demand(self, shop: Workshop) -> Demand:
        recipe = self._lesson(shop)[1]
        return Demand(recipe, self.pace.anchors, self.reply_count(recipe))

    def describe(self) -> Json:
        """The usual rate depends on the backbone, so the training log has that."""
        own = {"learning_rate": self.settings.learning_rate, "drift_bound": self._bounds.drift}
        return super().describe() | self.pace._asdict() | own

    def recipe(
        self, task: Sequence[Example], header: Json, seed: int = 0, phi_layer: int | None = None
    ) -> Recipe:
        """`task` is the training rows as token ids."""
        pace, steps = self.pace, self.settings.steps or self._steps(task)
        # At least once an epoch, but never so often that scoring costs as much as training.
        between = min(steps // _SCORES_A_RUN, len(task) // pace.batch_size)
        between = max(between, 2 * CALIBRATION_ROWS // pace.batch_size)
        return Recipe(
            layers=self._layers(header, phi_layer),
            steps=steps,
            learning_rate=pace.learning_rate,
            batch_size=pace.batch_size,
            retention_batch_size=pace.retention_batch_size,
            retention_weight=self.settings.retention_weight,
            bounds=self._bounds,
            check_every=pace.check_every,
            seed=seed,
            rank=self.rank,
            score_every=ceil_div(max(between, 1), pace.check_every) * pace.check_every,
            by_loss=responses.is_free_text(self._train_rows),
            stop_early=self.settings.steps is None,
        )

    def reply_count(self, recipe: Recipe) -> int:
        """How many of the backbone's replies training needs, the anchors included."""
        if not recipe.retention_weight:
            return 0
        enough = math.ceil(recipe.steps * recipe.retention_batch_size / _RETENTION_EPOCHS)
        retained = self.settings.retention_prompts or min(enough, _MAX_RETENTION_PROMPTS)
        return self.pace.anchors + retained

    def _steps(self, task: Sequence[Example]) -> int:
        if self.settings.epochs:
            return math.ceil(self.settings.epochs * len(task) / self.pace.batch_size)
        examples: float = len(task)
        if self.writes:
            enough = _TOKENS_TO_WRITE / fmean(len(example.inputs) for example in task)
            examples = max(examples, min(enough, _MAX_EPOCHS * len(task)))
        return max(math.ceil(min(examples, _MAX_EXAMPLES) / self.pace.batch_size), _MIN_STEPS)

    def _lesson(self, shop: Workshop) -> tuple[list[Example], Recipe]:
        if self._task is None:
            self._task = task_examples(shop.inputs.train, shop.frame)
            if self.settings.learning_rate is None:
                share = min(weight_size(shop.reference.file) / _SIZE_FOR_USUAL_RATE, 1) or 1
                self.pace = self.pace._replace(learning_rate=self.pace.learning_rate * share)
        header = shop.reference.file.header
        return self._task, self.recipe(self._task, header, shop.run.seed, shop.router.phi_layer)

    def _replies(self, shop: Workshop, done: Json) -> Json:
        """The backbone's greedy replies to general prompts: some to train on, others as anchors."""
        inputs, frame, length = shop.inputs, shop.frame, shop.run.reply_tokens
        if not self.settings.retention_weight:
            # Nothing then holds general replies, so the canaries watch the task's.
            rows = shuffled(inputs.calibration or inputs.train)[: self.pace.anchors]
            pairs = [(example.prompt, example.reply) for example in task_examples(rows, frame)]
            return {"anchors": pairs, "retention": pairs[:1]}

        def progress(_: str, done: int, total: int) -> None:
            shop.progress("Collecting the backbone's replies", done, total)

        backbone = in_bare_frame(shop.learner.lane(), frame)
        count = self.reply_count(self._lesson(shop)[1])
        prompts = ordinary_prompts(backbone, inputs.general, count, length)
        replies = shop.replies.generate(backbone, prompts, length, progress)
        pairs, anchors = (
            [*zip(prompts, replies, strict=True)],
            min(self.pace.anchors, len(prompts) - 1),
        )
        return {"anchors": pairs[:anchors], "retention": pairs[anchors:]}

    def _train(self, shop: Workshop, done: Json) -> Json:
        learner, frame, (task, recipe) = shop.learner, shop.frame, self._lesson(shop)
        trained = train_skill(
            learner.lane(),
            task,
            *general_examples(done["replies"]),
            recipe,
            shop.folder / CHECKPOINTS,
            shop.progress,
            replayable=shop.keeps_work,
            calibration=task_examples(shuffled(shop.inputs.calibration)[:CALIBRATION_ROWS], frame),
            max_seconds=60 * (self.settings.max_minutes or math.inf),
        )
        if not trained.log["failure"]:
            contract, origin = shop.start_candidate()
            origin |= {key: getattr(recipe, key) for key in ("steps", "learning_rate", "seed")}
            recipe.form.append(shop.candidate, shop.run.id, trained.params, contract, origin)
        shape: Json = {"layers": list(recipe.layers), "rank": recipe.rank}
        shape |= {"learning_rate": recipe.learning_rate}
        result = {"log": trained.log | shape | {"precision": learner.config.precision}}
        if shop.keeps_work:
            result["replay"] = describe_training(shop.folder, learner, recipe, task)
        return result
