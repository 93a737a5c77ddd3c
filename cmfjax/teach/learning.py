"""The training stages of `teach`: the replies to retain, and the examples."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cmfjax.data import Row
from cmfjax.data.rows import distinct, shuffled
from cmfjax.errors import InputError
from cmfjax.files import Json
from cmfjax.model import Model
from cmfjax.model.chat.frame import Frame
from cmfjax.packing import Example
from cmfjax.progress import Progress
from cmfjax.skills.tuning.training import Recipe
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.replies import ReplyCache

MAX_EXAMPLE_TOKENS = 2048
_RETENTION_EPOCHS, _MAX_RETENTION_PROMPTS = 4, 448


def reply_count(config: TeachConfig, recipe: Recipe) -> int:
    """How many of the backbone's replies training needs, the anchors included."""
    if not recipe.retention_weight:
        return config.anchors + 1
    enough = math.ceil(recipe.steps * recipe.retention_batch_size / _RETENTION_EPOCHS)
    return config.anchors + (config.retention_prompts or min(enough, _MAX_RETENTION_PROMPTS))


def ordinary_prompts(
    backbone: Model, rows: Sequence[Row], count: int, reply_tokens: int
) -> list[list[int]]:
    """`count` framed prompts, in hash order, without the longest fifth, which cost the most."""
    framed = [backbone.frame.encode_prompt(row.request) for row in shuffled(distinct(rows))]
    cutoff = sorted(map(len, framed))[len(framed) * 4 // 5]
    fitting = [
        ids
        for ids in framed
        if len(ids) <= min(cutoff, backbone.config.max_positions - reply_tokens)
    ]
    if len(fitting) < 2:
        raise InputError(f"the general prompts leave no room for {reply_tokens} reply tokens")
    return fitting[:count]


def collect_replies(
    config: TeachConfig,
    inputs: Inputs,
    recipe: Recipe,
    backbone: Model,
    cache: ReplyCache,
    progress: Progress,
) -> Json:
    """The backbone's greedy replies to general prompts: some to train on, others as anchors."""
    count = reply_count(config, recipe)
    prompts = ordinary_prompts(backbone, inputs.general, count, config.reply_tokens)
    replies = cache.generate(
        backbone,
        prompts,
        config.reply_tokens,
        progress=lambda _, done, total: progress("Collecting the backbone's replies", done, total),
    )
    pairs, anchors = list(zip(prompts, replies, strict=True)), min(config.anchors, len(prompts) - 1)
    return {"anchors": pairs[:anchors], "retention": pairs[anchors:]}


def in_bare_frame(backbone: Model, skill_frame: Frame) -> Model:
    """The backbone in a skill's frame, less its system prompt. Their replies then compare."""
    return replace(backbone, frame=replace(skill_frame, habits=None))


def task_examples(rows: Sequence[Row], frame: Frame) -> list[Example]:
    return [
        Example(frame.encode_prompt(r.request), frame.encode_reply(r.response or "")) for r in rows
    ]


def general_examples(replies: Json) -> tuple[list[Example], list[Example]]:
    """From `collect_replies`: the rows to train on, and the anchors."""
    general, anchors = (
        [Example(*pair) for pair in replies[key]] for key in ("retention", "anchors")
    )
    return general, anchors
