"""Leaving out the few rows that do not fit the model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cmfjax.data import Row
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.chat.frame import Frame
from cmfjax.teach.inputs import Inputs, without

MAX_EXAMPLE_TOKENS = 2048
# Past this, the gates would speak for the short rows alone.
_MOST_LEFT_OUT = 0.1


def framed(frame: Frame, row: Row, reply_room: int) -> tuple[list[int], int]:
    """The ids of its prompt, and the length of its response if it has one."""
    try:
        prompt = frame.encode_prompt(row.request)
    except UnsupportedError as error:
        raise InputError(f"{row.place}: {error}") from None
    return prompt, reply_room if row.response is None else len(frame.encode_reply(row.response))


def fitting(inputs: Inputs, frames: dict[str, Frame], context: int, reply_room: int) -> Inputs:
    """`frames` names the sets that the backbone must run, and the frame of each."""
    limit, kept, long = min(context, MAX_EXAMPLE_TOKENS), dict[str, Any](), list[Row]()
    for name, frame in frames.items():
        rows: Sequence[Row] = inputs.sets[name]
        lengths = {row: len(p) + n for row in rows for p, n in [framed(frame, row, reply_room)]}
        over = [row for row in rows if lengths[row] > limit]
        if len(over) > max(_MOST_LEFT_OUT * len(rows), 1):
            raise InputError(
                f"{over[0].place}: {lengths[over[0]]} tokens, and the limit is {limit}. "
                f"{len(over)} of {len(rows)} rows are too long; shorten or remove them"
            )
        kept[name], long = without(rows, over), long + over
    return replace(inputs, **kept, too_long=long)
