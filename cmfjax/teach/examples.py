"""Rows as the token ids that training and the measure of agreement read."""

from collections.abc import Sequence
from dataclasses import replace

from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.data.rows import distinct, shuffled
from cmfjax.errors import InputError
from cmfjax.model import Model
from cmfjax.model.chat.frame import Frame
from cmfjax.model.packing import Example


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


def in_bare_frame(backbone: Model, skill_frame: Frame) -> Model:
    """The backbone in a skill's frame, less its system prompt. Their replies then compare."""
    return replace(backbone, frame=replace(skill_frame, habits=None))


def task_examples(rows: Sequence[Row], frame: Frame) -> list[Example]:
    return [
        Example(frame.encode_prompt(r.request), frame.encode_reply(r.response or "")) for r in rows
    ]


def general_examples(replies: Json) -> tuple[list[Example], list[Example]]:
    """From the `replies` stage: the rows to train on, and the anchors."""
    general, anchors = (
        [Example(*pair) for pair in replies[key]] for key in ("retention", "anchors")
    )
    return general, anchors
