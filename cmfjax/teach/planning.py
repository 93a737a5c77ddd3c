"""Choosing how to learn from the data: the method, its depth and its length."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from cmfjax import cmf
from cmfjax.data import Row, responses
from cmfjax.data.answers import CALL, END_THINK
from cmfjax.data.conversations import features
from cmfjax.errors import InputError
from cmfjax.integers import ceil_div
from cmfjax.model.linear.narrow import has_bf16_units
from cmfjax.packing import Example
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.fitting.fit import last_fifth
from cmfjax.skills.tuning.training import Recipe
from cmfjax.teach.config import TeachConfig
from cmfjax.training import Bounds

CALIBRATION_ROWS = 128
_MIN_STEPS, _MAX_EXAMPLES = 60, 7200
# Learning to write takes about this many tokens, however few examples hold them.
_TOKENS_TO_WRITE, _MAX_EPOCHS = 110_000, 6
_SCORES_A_RUN = 4
_RANK, _SHORT_EXAMPLE = 16, 100
# A task's own log-probabilities are meant to move far, but a diverging run moves them further.
_DRIFT_WHILE_LEARNING = 60.0
# Copying from a prompt needs the middle layers too. The router reads below them.
_FFN_SHARE_TO_WRITE = 0.6
_DEEP_FFN = {"learning_rate": 3e-4, "retention_batch_size": 4, "check_every": 8}
_LORA = {
    "learning_rate": 2e-3,
    "retention_batch_size": 2,
    "retention_weight": 0.0,
    "anchors": 4,
    "check_every": 16,
}


def learns_in_bf16(config: TeachConfig) -> bool:
    return config.precision is None and has_bf16_units()


def watches_task(config: TeachConfig) -> bool:
    """With no retention term nothing holds general replies, so the canaries watch the task's."""
    return config.method == "lora" and not config.retention_weight


def choose_method(config: TeachConfig, train: Sequence[Row]) -> tuple[TeachConfig, str | None]:
    """`config` with its method and that method's defaults; and why, if it was left to cmfjax."""
    closed, method, why = responses.is_closed_set(train), config.method, None
    if method == "auto":
        count = len(set(responses.answers(train)))
        method, found = "lora", "must be written and not chosen"
        if closed:
            obstacle = _against_labels(config, train)
            method, found = "lora" if obstacle else "labels", f"form a closed set{obstacle}"
        counts = f"{count} different responses of {len(train)} examples"
        why = f"Method: {method}, as the {counts} {found}."
    if config.rank and method != "lora":
        raise InputError(f"rank belongs to LoRA, and the method is {method}; pass --method lora")
    for name in ("min_precision", "decline_share"):
        if getattr(config, name) is not None and method != "labels":
            raise InputError(f"{name} belongs to label skills, and the method is {method}")
    if method == "labels" and (unused := _training_settings(config)):
        raise InputError(f"a label skill is not trained step by step, so {unused} does not apply")
    if method == "labels" and not responses.repeats_often(train):
        raise InputError(
            "most responses occur only once, so they are no labels; pass --method lora"
        )
    config = replace(config, method=method)
    if method == "lora":
        config = config._with_defaults(**_LORA, batch_size=_lora_batch(train))
        if watches_task(config):
            config = config._with_defaults(drift_bound=_DRIFT_WHILE_LEARNING)
    elif not closed:
        config = config._with_defaults(**_DEEP_FFN)
    return config, why


def _lora_batch(train: Sequence[Row]) -> int:
    """Small steps learn most from each example, but a step has a cost however few tokens it has."""
    letters = fmean(len(row.prompt) + len(row.response or "") for row in train)
    return 8 if letters < _SHORT_EXAMPLE else 4


def _training_settings(config: TeachConfig) -> str:
    given = [name for name in ("steps", "epochs", "layers", "rank") if getattr(config, name)]
    return " or ".join(given + ["the metric loss"] * (config.metric == "loss"))


def _against_labels(config: TeachConfig, train: Sequence[Row]) -> str:
    """Why a head on the last message cannot stand in for training, if so."""
    if given := _training_settings(config):
        return f", but {given} was given"
    if features(row.request for row in train) & {"turns", "results"}:
        return ", but may depend on earlier turns"
    if any(tag in text for text in responses.answers(train) for tag in (CALL, END_THINK)):
        return ", but call tools or think"
    return ""


def make_recipe(
    config: TeachConfig, train: Sequence[Row], task: Sequence[Example], base: cmf.CmfFile
) -> Recipe:
    """`task` is `train` as token ids."""
    writes = not responses.is_closed_set(train)
    steps = config.steps or _steps(config, task, writes)
    # At least once an epoch, but never so often that scoring costs as much as training.
    between = min(steps // _SCORES_A_RUN, len(task) // config.batch_size)
    between = max(between, 2 * CALIBRATION_ROWS // config.batch_size)
    return Recipe(
        layers=_layers(config, base, writes),
        steps=steps,
        learning_rate=config.learning_rate,
        batch_size=config.batch_size,
        retention_batch_size=config.retention_batch_size,
        retention_weight=config.retention_weight,
        bounds=Bounds(config.retention_bound, config.drift_bound),
        check_every=config.check_every,
        seed=config.seed,
        rank=(config.rank or _RANK) if config.method == "lora" else None,
        score_every=ceil_div(max(between, 1), config.check_every) * config.check_every,
        by_loss=responses.is_free_text(train),
        stop_early=config.steps is None,
    )


def _steps(config: TeachConfig, task: Sequence[Example], writes: bool) -> int:
    if config.epochs:
        return math.ceil(config.epochs * len(task) / config.batch_size)
    examples: float = len(task)
    if writes:
        enough = _TOKENS_TO_WRITE / fmean(len(example.inputs) for example in task)
        examples = max(examples, min(enough, _MAX_EPOCHS * len(task)))
    return max(math.ceil(min(examples, _MAX_EXAMPLES) / config.batch_size), _MIN_STEPS)


def _layers(config: TeachConfig, base: cmf.CmfFile, writes: bool) -> range:
    depth = base.header["arch"]["num_layers"]
    if config.method == "lora":
        if (count := config.layers or depth) > depth:
            raise InputError(f"this model has only {depth} layers; lower `layers`")
        return range(depth - count, depth)
    # cortiq's rule: φ comes from below every FFN skill.
    routed_at = (
        base.header["router"]["phi"]["layer"] if scored_classes(base.header) else config.phi_layer
    )
    available = depth - 1 - (routed_at or 0)
    suited = math.ceil(_FFN_SHARE_TO_WRITE * depth) if writes else len(last_fifth(depth))
    count = config.layers or min(suited, available)
    if not 1 <= count <= available:
        raise InputError(
            f"a skill can train at most {max(available, 0)} of this model's {depth} layers, since "
            f"the router reads layer {routed_at or 0}; lower `layers` or `phi_layer`, "
            "or pass --method lora"
        )
    return range(depth - count, depth)
