"""A lane's greedy answers to gate examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cmfjax.data import Row
from cmfjax.gates.checks.scorers import Scorer
from cmfjax.model import Model, generate
from cmfjax.model.inspect.teacher_forcing import score_replies
from cmfjax.packing import Example
from cmfjax.progress import Progress

_FIRST_LOOK = 8
_LOOP_WORDS = 4


class Answer(NamedTuple):
    text: str
    stopped: bool = True

    @property
    def loops(self) -> bool:
        """Whether most of its runs of a few words repeat an earlier one."""
        words = self.text.split()
        runs = list(zip(*(words[start:] for start in range(_LOOP_WORDS)), strict=False))
        return len(set(runs)) < len(runs) / 2


def framed(model: Model, rows: Sequence[Row]) -> list[Example]:
    frame = model.frame
    return [
        Example(frame.encode_prompt(r.request), frame.encode_reply(r.response or "")) for r in rows
    ]


def losses(model: Model, rows: Sequence[Row]) -> np.ndarray:
    return score_replies(model, framed(model, rows)).loss


def answer_all(
    model: Model, rows: Sequence[Row], scorer: Scorer, progress: Progress, give_up: bool = False
) -> list[Answer]:
    """With `give_up`, an answer ends as soon as it cannot be right, which changes no score."""
    examples = framed(model, rows)
    room = model.config.max_positions - max(len(example.prompt) for example in examples)
    tokens = min(scorer.room(max(len(example.reply) for example in examples)), room)

    def run(indices: Sequence[int], limit: int) -> dict[int, Answer]:
        replies = generate(model, [examples[i].prompt for i in indices], limit, progress=progress)
        return {
            index: Answer(model.frame.decode(reply).strip(), reply[-1] in model.frame.stop_ids)
            for index, reply in zip(indices, replies, strict=True)
        }

    everything = range(len(rows))
    if not (give_up and scorer.binary and tokens > _FIRST_LOOK):
        return list(run(everything, tokens).values())
    found = run(everything, _FIRST_LOOK)
    still_open = [i for i, a in found.items() if not (a.stopped or scorer.is_lost(a.text, rows[i]))]
    return list((found | run(still_open, tokens)).values())
