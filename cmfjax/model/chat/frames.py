"""A model's frames, and which of them the backbone and each skill run in."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cmfjax import cmf
from cmfjax._io.files import Json, read_bytes
from cmfjax.cmf.records import origin_field
from cmfjax.data import schemas
from cmfjax.data.answers import Answer, read_response
from cmfjax.data.conversations import as_conversation
from cmfjax.data.rows import Row
from cmfjax.errors import InputError, UnsupportedError
from cmfjax.model.chat.dialect import USER, Dialect
from cmfjax.model.chat.frame import CMF_IM_V1, IM_END, IM_START, RAW, Frame
from cmfjax.model.chat.habits import FEATURES, Habits
from cmfjax.model.chat.template import Template, fixed_date
from cmfjax.model.chat.vocabulary import Vocabulary

TEMPLATE, CLASSIC = "template", "classic"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_BARE = (
    "{{ leading }}{{ messages[0].content + '\\n' }}"
    "{% if not add_generation_prompt %}{{ messages[-1].content }}{% endif %}"
)


@dataclass(frozen=True, eq=False)
class Frames:
    vocabulary: Vocabulary
    settings: Json
    """The header's `tokenizer_config`."""
    extras: Json
    """What that has no place for: `special_tokens` by name, and a `tool_template`."""
    dated: bool = True
    """Whether the backbone's template sees today's date, and not a fixed one."""

    @classmethod
    def of(cls, tokenizer_json: bytes, settings: Json, extras: object = None) -> "Frames":
        return cls(Vocabulary(tokenizer_json), settings, extras if isinstance(extras, dict) else {})

    @classmethod
    def from_file(cls, file: cmf.CmfFile) -> "Frames":
        beside, provenance = file.path.with_name("tokenizer.json"), file.header.get("provenance")
        if not file.vocab and not beside.is_file():
            raise UnsupportedError(
                "it embeds no tokenizer, and there is no tokenizer.json beside it"
            )
        return cls.of(
            file.vocab or read_bytes(beside),
            file.header.get("tokenizer_config") or {},
            provenance.get("chat") if isinstance(provenance, dict) else None,
        )

    def named(self, name: str | None = None) -> Frame:
        """`template`, `cmf-im-v1`, `raw` or `classic`. By default, the model's own."""
        if name == CLASSIC:
            return self.classic
        if name in ("raw", RAW):
            return self._frame(RAW, Template(_BARE, {"leading": self.vocabulary.leading}))
        if name == CMF_IM_V1:
            if not self._has_chatml:
                raise InputError(f"{CMF_IM_V1} needs {IM_START} and {IM_END} in the vocabulary")
            return self._frame(CMF_IM_V1, Template(_CHATML, self._special_tokens))
        if name == TEMPLATE:
            return self._own(self.dated)
        if name is not None:
            raise InputError(
                f"unknown frame {name!r}; choose template, {CMF_IM_V1}, raw or classic"
            )
        if self.settings.get("chat_template") and not (self._has_chatml and self.template_fault):
            return self.named(TEMPLATE)
        return self.named(CMF_IM_V1 if self._has_chatml else RAW)

    @cached_property
    def template_fault(self) -> str | None:
        """Why the model's chat template cannot be used, if it has one."""
        try:
            if self.settings.get("chat_template"):
                self._own(dated=False)
        except UnsupportedError as error:
            return str(error)
        return None

    @cached_property
    def classic(self) -> Frame:
        """The frame of φ, of dumps, and of skills that record no habits.

        It is `cmf-im-v1` wherever the vocabulary allows. A template gets no date and no arguments.
        """
        if self._has_chatml or not self.settings.get("chat_template"):
            return replace(self.named(CMF_IM_V1 if self._has_chatml else RAW), classic=True)
        with suppress(UnsupportedError):
            bare = Template(self.settings["chat_template"], self._tokens_by_id, clock=None)
            return replace(self._frame(_contract(bare), bare), classic=True)
        return self._own(dated=False)

    def for_learning(
        self,
        rows: Sequence[Row],
        name: str | None = None,
        adopted: bool = False,
        generates: bool = True,
    ) -> Frame:
        """The frame in which to teach `rows`: the short `cmf-im-v1` unless they need more.

        An `adopted` skill was trained elsewhere, and so under the model's own template.
        """
        habits, fixed = Habits.of(rows, by_heart=not adopted), replace(self, dated=False)
        if generates:
            answers = [read_response(row.response or "") for row in rows]
            requests = [as_conversation(row.request) for row in rows]
            habits = replace(habits, schema=schemas.learn(answers, requests))
        own = fixed.named().dialect
        needs_own = adopted or habits.arguments != {"enable_thinking": False}
        if name == CLASSIC or name is None:
            prefers_own = name is None and "tools" in habits.features and own.shows_tools
            short = CMF_IM_V1 if self._has_chatml and not (name is None and needs_own) else None
            names = [None, short] if prefers_own else [short]
        else:
            names = [name]
        for frame in (_with_habits(fixed.named(name), habits) for name in names):
            if (unread := _first_unread(frame, rows)) is None:
                return frame
            place = f"{Path(unread.file).name} line {unread.line}"
        raise UnsupportedError(
            f"this chat template writes the tool call of {place} in a form that cannot be "
            "read back" + (f"; pass --frame {CMF_IM_V1}" if self._has_chatml else "")
        )

    def of_skill(self, record: Json) -> Frame | None:
        """The frame that a skill learned. None if its contract names none of this model's."""
        name, *features = (record.get("prompt_contract") or self.classic.contract).split("+")
        if not FEATURES.keys() >= {*features}:
            return None
        stored, seen = origin_field(record, "frame"), frozenset(features)
        if stored is None and name == self.classic.contract:
            seen = seen if record.get("prompt_contract") else frozenset(["system", "turns"])
            return replace(self.classic, habits=Habits(seen))
        unthinking = Habits(seen, arguments={"enable_thinking": False})
        habits = unthinking if stored is None else Habits.from_json(stored, seen)
        with suppress(InputError, UnsupportedError):
            frame = self.named(name) if name in (CMF_IM_V1, RAW) else self._own(dated=False)
            if frame.contract == name:
                return _with_habits(frame, habits)
        return None

    @property
    def _has_chatml(self) -> bool:
        return {IM_START, IM_END} <= self.vocabulary.added.keys()

    @property
    def _tokens_by_id(self) -> Json:
        eos = next(iter(self.settings.get("eos_token_ids", [])), None)
        ids = {"bos_token": self.settings.get("bos_token_id"), "eos_token": eos}
        return {name: self.vocabulary.spelling(token) for name, token in ids.items()}

    @property
    def _special_tokens(self) -> Json:
        named = self.extras.get("special_tokens")
        return named if named and isinstance(named, dict) else self._tokens_by_id

    def _own(self, dated: bool) -> Frame:
        if not self.settings.get("chat_template"):
            raise InputError("the model has no chat template; choose another frame")
        variables = {"tools": None, "documents": None} | self._special_tokens
        source, tool_source = self.settings["chat_template"], self.extras.get("tool_template")
        fixed = Template(source, variables, fixed_date, tool_source and str(tool_source))
        today = Template(source, variables, tool_source=fixed.tool_source)
        return self._frame(_contract(fixed), today if dated else fixed)

    def _frame(self, contract: str, template: Template) -> Frame:
        eos = tuple(self.settings.get("eos_token_ids", []))
        frame = Frame(self.vocabulary, Dialect(template), contract, eos)
        frame.stop_ids  # noqa: B018  (renders a reply, so that a broken template fails here)
        return frame


def _contract(template: Template) -> str:
    prompt = Dialect(template).render([USER], True)
    if USER.content not in prompt:
        raise UnsupportedError("its chat template does not place the user's text")
    return f"chat-template:{hashlib.sha256(prompt.encode()).hexdigest()[:16]}"


def _first_unread(frame: Frame, rows: Sequence[Row]) -> Row | None:
    """A row whose calls, once in the template's form, would be read as other calls or as none."""

    def values(answer: Answer) -> list[tuple[str, object]]:
        return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]

    for row in rows:
        if wanted := values(read_response(row.response or "")):
            reader = replace(frame.reader(row.request), tools=None)
            if values(reader.read(frame.decode(frame.encode_reply(row.response or "")))) != wanted:
                return row
    return None


def _with_habits(frame: Frame, habits: Habits) -> Frame:
    return replace(frame.with_defaults(**habits.arguments), habits=habits)
