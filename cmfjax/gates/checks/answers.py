"""A lane's greedy answers to gate examples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cmfjax._io.progress import Progress
from cmfjax.data import Row
from cmfjax.data.answers import with_calls
from cmfjax.data.responses import without_thinking
from cmfjax.engine import Request, generation
from cmfjax.engine.schemas import SCHEMA_TOKENS, Constraint
from cmfjax.engine.scoring import score_replies
from cmfjax.gates.checks.scorers import Scorer
from cmfjax.model import Model
from cmfjax.model.nn.forward import check_prompts
from cmfjax.model.packing import Example

_FIRST_LOOK = 8
_LOOP_WORDS = 4
_THINKING_TOKENS = (16, 512)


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


def _unthinking(model: Model) -> Model:
    """A skill thinks if it learned to, and the backbone only where a row asks for it."""
    if model.frame.habits is not None:
        return model
    return replace(model, frame=model.frame.with_defaults(enable_thinking=False))


def losses(model: Model, rows: Sequence[Row]) -> np.ndarray:
    return score_replies(model, framed(_unthinking(model), rows)).loss


def answer_all(
    model: Model, rows: Sequence[Row], scorer: Scorer, progress: Progress, give_up: bool = False
) -> list[Answer]:
    """With `give_up`, an answer ends as soon as it cannot be right, which changes no score."""
    model = _unthinking(model)
    examples = framed(model, rows)
    room = model.config.max_positions - max(len(example.prompt) for example in examples)
    stops, has_schema = (
        model.frame.stop_ids,
        model.frame.habits and model.frame.habits.is_structured,
    )
    tokens = min(scorer.room(max(len(example.reply) for example in examples)), room)

    thought: set[int] = set()

    def generated(indices: Sequence[int], limit: int) -> dict[int, Answer]:
        requests = [
            Request(
                examples[i].prompt,
                limit,
                None,
                stops,
                constraint=Constraint.of(model, rows[i].request),
            )
            for i in indices
        ]
        check_prompts(model.config, [request.ids for request in requests], max(limit, 1))
        replies = generation.replies({None: model}, requests, None, progress)
        found = {}
        for index, reply in zip(indices, replies, strict=True):
            parsed = model.frame.reader(rows[index].request).parsed(model.frame.decode(reply))
            thought.update([index] * parsed.has_thought)
            answer = parsed.answer
            written = with_calls(answer.text.strip(), answer.tool_calls)
            found[index] = Answer(written, reply[-1] in stops)
        return found

    def run(indices: Sequence[int], limit: int) -> dict[int, Answer]:
        """Thinking does not use up the room that the answer was given."""
        found = generated(indices, limit)
        for extra in _THINKING_TOKENS:
            if cut := [i for i in indices if i in thought and not found[i].stopped]:
                found |= generated(cut, min(limit + extra, room))
        # Under a schema every answer ends, and service waits for that.
        if has_schema and limit < room and (cut := [i for i in indices if not found[i].stopped]):
            found |= generated(cut, min(max(limit, SCHEMA_TOKENS), room))
        return found

    everything = range(len(rows))
    if not (give_up and scorer.binary and scorer.gives_up and tokens > _FIRST_LOOK):
        return list(run(everything, tokens).values())
    found = run(everything, _FIRST_LOOK)
    judged = [*map(without_thinking, rows)]
    still_open = [
        i for i, a in found.items() if not (a.stopped or scorer.is_lost(a.text, judged[i]))
    ]
    return list((found | run(still_open, tokens)).values())
