"""From a request to token ids, and from generated ids to an answer."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tokenizers import Tokenizer

from cmfjax.data.answers import CALL, END_CALL, END_THINK, THINK, Answer, written_calls
from cmfjax.data.conversations import Conversation, Request, as_conversation, features
from cmfjax.data.messages import AnyMessage, DetailedMessage, Message, parameters
from cmfjax.errors import UnsupportedError
from cmfjax.model.chat.demands import NO_DEMANDS, Demands
from cmfjax.model.chat.dialect import REPLY, USER, Dialect, shared_length
from cmfjax.model.chat.escaping import Markers, encode_apart, map_message, map_texts
from cmfjax.model.chat.habits import Habits
from cmfjax.model.chat.notations import JSON
from cmfjax.model.chat.reading import THINK_TAGS, Reader, ThinkTags
from cmfjax.model.chat.vocabulary import Vocabulary, any_of

CMF_IM_V1, RAW = "cmf-im-v1", "raw-v1"
IM_START, IM_END = "<|im_start|>", "<|im_end|>"
_THOUGHT = re.compile(rf"\s*{THINK}(.*?{END_THINK}\n*)", re.DOTALL)


@dataclass(frozen=True)
class Frame:
    """A tokenizer together with the text that surrounds each turn. `Frames` makes them."""

    vocabulary: Vocabulary
    dialect: Dialect
    contract: str
    """`cmf-im-v1`, `raw-v1`, or `chat-template:` and a digest."""
    eos_ids: tuple[int, ...]
    habits: Habits | None = None
    """Those of the skill whose frame this is."""
    classic: bool = False
    """Whether users' text can hold no added token at all, as older skills learned."""

    def __hash__(self) -> int:
        return hash((self.contract, self.eos_ids))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.vocabulary.tokenizer

    @property
    def tokenizer_json(self) -> bytes:
        return self.vocabulary.json

    @cached_property
    def prefix(self) -> str:
        """What stands before a lone user message."""
        return self._probe.partition(USER.content)[0]

    @cached_property
    def suffix(self) -> str:
        return self._probe.partition(USER.content)[2]

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The end of a turn comes first."""
        closer = any_of(self.vocabulary.added).match(self._closing.lstrip())
        ending = self.encode(closer[0])[-1:] if closer else []
        return tuple(dict.fromkeys([*ending, *self.eos_ids]))

    @property
    def end_of_turn(self) -> int | None:
        return next(iter(self.stop_ids), None)

    def encode(self, text: str) -> list[int]:
        """Ids of `text`, with chat markers recognised and nothing added."""
        return self.vocabulary.encode(text)

    def encode_plain(self, text: str) -> list[int]:
        """Ids of `text` in which every added token is ordinary characters, as φ reads it."""
        return self.vocabulary.encode_plain(text)

    def encode_prompt(self, request: Request) -> list[int]:
        """Ids of a request, up to where the reply begins. No message's text can forge a turn."""
        whole = self._prepared(request)
        if self.classic and features([whole]) <= {"system", "turns"}:
            texts = "".join(message.content for message in whole.messages)
            if self.vocabulary.has_added(texts):
                return encode_apart(self.vocabulary, self._render, whole.messages)
        text = self._markers.escaped(lambda escape: self._prompt(map_texts(escape, whole)))
        return self.vocabulary.encode_escaped(text)

    def encode_begun(self, request: Request, begun: str) -> list[int]:
        """Ids of a request and of the start of its reply, which a model can go on from."""

        def render(escape: Callable[[str], str]) -> str:
            whole = map_texts(escape, self._prepared(request))
            messages = [*whole.messages, Message("assistant", escape(begun) + REPLY.content)]
            tools = [*map(json.loads, whole.tools)]
            text = self.dialect.render(messages, False, tools, whole.arguments)
            if REPLY.content not in text:
                raise UnsupportedError("the model's chat template cannot continue this message")
            return text.rpartition(REPLY.content)[0]

        return self.vocabulary.encode_escaped(self._markers.escaped(render))

    def encode_reply(self, text: str) -> list[int]:
        """Ids that a model must produce to reply with `text` and stop.

        They are the ids that the reply has inside a whole conversation. Tool calls that are
        written as `Answer.written` has them take the template's own form.
        """
        if self.end_of_turn is None:
            raise UnsupportedError(
                "the model names no end-of-turn token, so it cannot learn to stop"
            )
        body = self._markers.escaped(lambda escape: self._reply_text(text, escape))
        ids = self._continuing(body)
        stop = next((i for i, token in enumerate(ids) if token in self.stop_ids), None)
        if stop is not None:
            return ids[: stop + 1]
        return [*self._continuing(body.removesuffix(self._closing)), self.end_of_turn]

    def with_bos(self, ids: list[int]) -> list[int]:
        """`ids` after whatever the tokenizer itself puts before a bare text."""
        leading = self.encode(self.vocabulary.leading)
        return ids if ids[: len(leading)] == leading else leading + ids

    def decode(self, ids: Iterable[int]) -> str:
        """All that was generated. `answer` takes it apart."""
        return self.vocabulary.decode(token for token in ids if token not in self.stop_ids)

    def reader(self, request: Request = "", demands: Demands = NO_DEMANDS) -> Reader:
        """What takes apart the replies to `request`."""
        if demands.bare:
            return Reader(stops=demands.stops)
        habits, offered = self.habits or Habits(), parameters(as_conversation(request).tools)
        tools = offered or habits.tools or (None if habits.calls else ())
        tools = () if demands.calls == "none" else tools
        tags, opened = self.think_tags if self.thinks else None, False
        if tags and demands.begun is not None:
            opened = tags.opening in demands.begun and tags.closing not in demands.begun
            tags = tags if opened else None
        elif tags:
            opened = self._opens_thought(self._prompt(self._prepared(request)))
        return Reader(
            tags,
            opened,
            tools,
            offered | ((habits.schema or {}).get("calls") or {}) if habits.tools else offered,
            (tools != () and self.dialect.notation) or JSON,
            self._trailer,
            demands.stops,
            demands.one_call,
        )

    def answer(self, ids: Iterable[int], request: Request = "") -> Answer:
        """The thinking, text and tool calls in a generated reply to `request`."""
        return self.reader(request).read(self.decode(ids))

    @cached_property
    def think_tags(self) -> ThinkTags:
        """The template's, else the vocabulary's, else `<think>`."""
        places = (self.dialect.template.source, self.vocabulary.added)
        return next((t for own in places for t in THINK_TAGS if t.closing in own), THINK_TAGS[0])

    @cached_property
    def thinks(self) -> bool:
        """Whether a reply may begin with a think block."""
        closing = self.think_tags.closing
        known = closing in self.vocabulary.added or closing in self.dialect.template.source
        return known or bool(self.habits and self.habits.thinks)

    def contract_for(self, requests: Iterable[Request]) -> str:
        """The contract of a skill learned from `requests`, such as `cmf-im-v1+system+turns`."""
        seen = features(requests) | (self.habits.features if self.habits else set())
        return "+".join([self.contract, *sorted(seen)])

    def with_defaults(self, **variables: object) -> "Frame":
        """With these template arguments for requests that do not set them."""
        template = self.dialect.template
        changed = replace(template, variables={**template.variables, **variables})
        return replace(self, dialect=Dialect(changed))

    def _prepared(self, request: Request) -> Conversation:
        whole = as_conversation(request)
        return self.habits.applied(whole) if self.habits else whole

    def _prompt(self, request: Conversation) -> str:
        tools = [*map(json.loads, request.tools)]
        return self.dialect.render(request.messages, True, tools, request.arguments)

    def _render(self, messages: Sequence[AnyMessage], prompting: bool = True) -> str:
        return self.dialect.render(messages, prompting)

    @cached_property
    def _probe(self) -> str:
        return self._render([USER])

    @cached_property
    def _closing(self) -> str:
        return self._render([USER, REPLY], False).partition(REPLY.content)[2]

    @cached_property
    def _trailer(self) -> str:
        stop = any_of([*map(self.vocabulary.spelling, self.stop_ids)]).search(self._closing)
        return self._closing[: stop.start()] if stop and not self.classic else ""

    @cached_property
    def _markers(self) -> Markers:
        added, template = self.vocabulary.added, self.dialect.template
        written = set(any_of(added).findall(self.dialect.turn_texts))
        source = template.source + (template.tool_source or "")
        written |= {token for token, special in added.items() if special and token in source}
        in_replies = {THINK, END_THINK, CALL, END_CALL}
        named = (template.variables.get(f"{role}_token") for role in ("bos", "eos", "pad"))
        always = {*map(self.vocabulary.spelling, self.stop_ids), *named, IM_START, IM_END}
        return Markers(frozenset((written - in_replies) | (added.keys() & always)))

    def _reply_text(self, text: str, escape: Callable[[str], str]) -> str:
        """What follows the prompt in a conversation that ends with this reply."""
        thought = _THOUGHT.match(text)
        answer = written_calls(text[thought.end() :] if thought else text)
        message = map_message(escape, DetailedMessage("assistant", answer.text, answer.tool_calls))
        tools = self.dialect.any_tools if answer.tool_calls else []
        prompt, plain, whole = (
            self.dialect.render([USER, *reply], not reply, tools)
            for reply in ([], [REPLY], [message])
        )
        # Some templates begin a reply in one way when they ask for it, and in another afterwards.
        start = prompt if whole.startswith(prompt) else plain.partition(REPLY.content)[0]
        body, opened = whole[shared_length(start, whole) :], self._opens_thought(prompt)
        opening, closing, padding = self.think_tags
        empty = re.match(rf"\s*(?:{re.escape(opening)})?\s*{re.escape(closing)}\s*", body)
        if thought and opening != THINK:
            inside = escape(thought[1].partition(END_THINK)[0].strip())
            block = (opening + padding) * (not opened) + inside + padding + closing
        elif thought:
            block = escape(thought[1].lstrip("\n") if opened else thought[0])
        else:
            return f"{padding}{closing}{2 * padding}{body}" if opened and not empty else body
        return block + body[empty.end() if empty else 0 :]

    def _opens_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.think_tags.opening)

    def _continuing(self, text: str) -> list[int]:
        """Ids of `text` after the prompt; if the two would share a token, after a neutral one."""
        for before in (self._probe, "\n", "\0"):
            head, whole = map(self.vocabulary.encode_escaped, (before, before + text))
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self.vocabulary.encode_escaped(text)
