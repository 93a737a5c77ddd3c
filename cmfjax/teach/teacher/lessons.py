"""What the teacher is asked, and the examples that come of it."""

import json
import random
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count, zip_longest

from cmfjax._io.files import Json
from cmfjax._numeric.integers import ceil_div
from cmfjax.data import Row, authors, responses
from cmfjax.data.conversations import as_conversation
from cmfjax.data.exchange import body_of
from cmfjax.data.labelling import Labelling
from cmfjax.data.rows import distinct, shuffled
from cmfjax.data.values import list_lines
from cmfjax.errors import InputError
from cmfjax.teach.settings import TeacherSettings
from cmfjax.teach.teacher.calls import Calls

_SHOWN, _A_CALL, _USUALLY_WRITTEN, _REPLY_TOKENS = 8, 20, 400, 2048
_WRITE = (
    "An assistant has this task: {task}\n\nThese are messages that people sent it:\n{shown}\n\n"
    "Write {count} new ones, as different from these and from each other as real people's are, in "
    "subject, length and wording. Reply with a JSON list of strings, and nothing else."
)
_LIST = re.compile(r"\[.*\]", re.DOTALL)
_LISTED = re.compile(r'^\s*(?:\d+[.)]|[-*•])\s+"?(.+?)"?\s*$', re.MULTILINE)


class Teacher:
    def __init__(self, settings: TeacherSettings, calls: Calls, seed: int) -> None:
        self._settings, self._calls, self._seed = settings, calls, seed
        self._shown: list[Row] = []
        self._labelling: Labelling | None = None

    @property
    def has_seen(self) -> set[str]:
        """The digests of the examples that guided it, which no gate may then hold."""
        return {row.digest for row in self._shown}

    def examples(self, rows: Sequence[Row], held_out: Sequence[Row]) -> list[Row]:
        """`rows`, all answered, and any that it writes. None of those is in `held_out`."""
        given = [row for row in rows if row.response is not None]
        if given and responses.repeats_often(given):
            self._labelling = Labelling.of(given)
        self._shown = _one_of_each_answer(given)[:_SHOWN] or shuffled(rows)[:_SHOWN]
        wanted = self._settings.write_prompts
        if wanted is None:
            wanted = max(_USUALLY_WRITTEN - len(rows), 0) if self._settings.describe else 0
        # Those of the user first, so that a teacher who cannot answer writes nothing.
        answered = self.answer(rows)
        return answered + self.answer(self._write(wanted, [*rows, *held_out]))

    def answer(self, rows: Sequence[Row]) -> list[Row]:
        """A row that gets no usable answer is named, and left out."""
        asked = [row for row in rows if row.response is None]
        replies = self._calls.ask([*map(self._question, asked)], "Asking the teacher")
        found = dict(zip(asked, replies, strict=True))
        if faulty := [row for row in asked if found[row]["fault"]]:
            where = f"{faulty[0].file} {list_lines([row.line for row in faulty])}"
            said = f"{where}: the teacher's answer cannot be used, as {found[faulty[0]]['fault']}"
            if 2 * len(faulty) > len(asked):
                raise InputError(said)
            warnings.warn(f"{said}. Such rows are left out", stacklevel=2)
        return [
            replace(row, response=self._tidy(found[row]["response"]), by=row.by or authors.TEACHER)
            if row in found
            else row
            for row in rows
            if row not in found or not found[row]["fault"]
        ]

    def _tidy(self, response: str) -> str:
        bare = self._labelling.tidy(response.strip("`*.\"' ")) if self._labelling else ""
        return bare if self._labelling and bare in self._labelling.names else response

    def _question(self, row: Row) -> Json:
        body, own = body_of(row.request), as_conversation(row.request).system
        examples = [shown for shown in self._shown if shown.response is not None]
        guide = [self._settings.describe, own]
        if self._labelling:
            guide.append("The answers so far: " + "; ".join(self._labelling.names))
        if examples:
            guide.append("Give only the answer, in the form of the earlier ones.")
        system = "\n\n".join(filter(None, guide))
        turns = [
            {"role": role, "content": text}
            for shown in examples
            for role, text in (("user", shown.prompt), ("assistant", shown.response))
        ]
        messages = [{"role": "system", "content": system}] * bool(system) + turns
        messages += body["messages"][own is not None :]
        tools = {"tools": body["tools"]} if "tools" in body else {}
        limits = {"temperature": 0, "max_completion_tokens": _REPLY_TOKENS}
        return {"messages": messages} | tools | limits

    def _write(self, wanted: int, known: Sequence[Row]) -> list[Row]:
        """In rounds, of at most twice the calls that would do if it never repeated itself."""
        written, seen = list[Row](), {row.digest for row in known}
        numbers, left = count(), 2 * ceil_div(wanted, _A_CALL)
        while calls := min(ceil_div(max(wanted - len(written), 0), _A_CALL), left):
            bodies = [self._request_to_write(next(numbers)) for _ in range(calls)]
            replies = self._calls.ask(bodies, "Asking the teacher for prompts")
            texts = chain.from_iterable(_prompts_in(reply["response"] or "") for reply in replies)
            written = distinct([*written, *(r for r in map(Row, texts) if r.digest not in seen)])
            left -= calls
        if len(written) < wanted:
            warnings.warn(f"the teacher wrote {len(written)} new prompts of {wanted}", stacklevel=3)
        # Each has the context of the user's own, such as their tools.
        around = as_conversation(known[0].request)
        around = replace(around, earlier=around.earlier[: around.system is not None], later=())
        place = Row("", file="written by the teacher", by=authors.WRITTEN)
        return [
            replace(place, line=line).asking(replace(around, text=row.prompt))
            for line, row in enumerate(written[:wanted], 1)
        ]

    def _request_to_write(self, number: int) -> Json:
        chosen = random.Random(f"{self._seed} {number}").sample(
            self._shown, min(len(self._shown), 4)
        )
        shown = "\n".join(json.dumps(row.prompt, ensure_ascii=False) for row in chosen)
        text = _WRITE.format(task=self._settings.describe, shown=shown, count=_A_CALL)
        limits = {"seed": 1000 * self._seed + number, "max_completion_tokens": _REPLY_TOKENS}
        return {"messages": [{"role": "user", "content": text}], "temperature": 1} | limits


def _one_of_each_answer(rows: Sequence[Row]) -> list[Row]:
    """Then a second of each, and so on."""
    by_answer: dict[str | None, list[Row]] = {}
    for row in shuffled(distinct(rows)):
        by_answer.setdefault(row.response, []).append(row)
    return [*filter(None, chain.from_iterable(zip_longest(*by_answer.values())))]


def _prompts_in(reply: str) -> list[str]:
    """Small models often give a numbered list in place of JSON."""
    try:
        listed = json.loads((_LIST.findall(reply) or [""])[0])
    except ValueError:
        listed = _LISTED.findall(reply)
    return [text.strip() for text in listed if isinstance(text, str) and text.strip()]
