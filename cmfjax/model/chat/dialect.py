"""What a template can say, found by trying it, and our own words for what it cannot."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cmfjax._io.files import Json
from cmfjax.data.answers import with_calls
from cmfjax.data.messages import AnyMessage, DetailedMessage, Message, ToolCall, detailed
from cmfjax.errors import UnsupportedError
from cmfjax.model.chat.notations import JSON, Notation, notation_of
from cmfjax.model.chat.template import Template

# Stand-ins for texts, so that a template shows what it puts around them.
USER, REPLY = Message("user", "\ue000user\ue001"), Message("assistant", "\ue000reply\ue001")
_SYSTEM, _FOLLOW_UP = Message("system", "\ue000system\ue001"), Message("user", "\ue000next\ue001")
_CALLS = tuple(ToolCall(f"probe_{n}", f'{{"key": "value{n}"}}', f"probeid0{n}") for n in (1, 2))
_RESULT = DetailedMessage("tool", "probe_result", tool_call_id=_CALLS[0].id, name=_CALLS[0].name)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL: Json = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS},
}
OFFER = (
    "You can call these tools:\n{tools}\n\nTo call one, reply with:\n"
    '<tool_call>\n{{"name": NAME, "arguments": OBJECT}}\n</tool_call>'
)


@dataclass(frozen=True)
class Dialect:
    template: Template

    def render(
        self,
        messages: Sequence[AnyMessage],
        prompting: bool,
        tools: Sequence[Json] = (),
        arguments: Mapping[str, object] | None = None,
    ) -> str:
        roles = [message.role for message in messages]
        if "system" in roles and not self.shows_system:
            self.template.render([*map(_plain, (_SYSTEM, USER))], True)  # it may say why
            raise UnsupportedError("the model's chat template has no place for a system prompt")
        if roles.count("user") > 1 and not self._shows_turns:
            raise UnsupportedError("the model's chat template has no place for earlier turns")
        if tools and not self.shows_tools:
            messages, tools = self._offering(messages, tools), ()
        return self.template.render(self._spelled(messages), prompting, tools, arguments)

    @cached_property
    def shows_tools(self) -> bool:
        return _TOOL["function"]["name"] in self._try([USER], [_TOOL])

    @cached_property
    def shows_calls(self) -> bool:
        return _CALLS[0].name in self.call_text(1)

    @cached_property
    def has_several(self) -> bool:
        """Whether a reply can hold more than one call."""
        return not self.shows_calls or _CALLS[1].name in self.call_text(2)

    @cached_property
    def notation(self) -> Notation | None:
        """How its calls are read. None if it writes them in a way that we do not know."""
        text = self.call_text(2) or self.call_text(1)
        return notation_of(text, _CALLS) if self.shows_calls else JSON

    @cached_property
    def turn_texts(self) -> str:
        """All that the template writes for a turn of each kind."""
        conversations = ([USER], [_SYSTEM, USER], [USER, REPLY, _FOLLOW_UP])
        return "".join(map(self._try, conversations)) + self._try([USER, REPLY], prompting=False)

    @property
    def any_tools(self) -> list[Json]:
        """Stand-in tools, if it takes some to select the template that can write a call."""
        return [_TOOL] if self.template.tool_source else []

    def call_text(self, count: int) -> str:
        """A reply of `count` calls, from where it differs from a reply of text."""
        calling = DetailedMessage("assistant", "", _CALLS[:count])
        plain, called = (
            self._try([USER, last], self.any_tools, False) for last in (REPLY, calling)
        )
        return called[shared_length(plain, called) :]

    @cached_property
    def shows_system(self) -> bool:
        shown = self._try([_SYSTEM, USER])
        return _SYSTEM.content in shown and USER.content in shown

    @cached_property
    def _shows_turns(self) -> bool:
        shown = self._try([USER, REPLY, _FOLLOW_UP])
        return all(message.content in shown for message in (USER, REPLY, _FOLLOW_UP))

    @cached_property
    def shows_results(self) -> bool:
        """A template that merely prints any role has not taught its model this one."""
        calling = DetailedMessage("assistant", "", _CALLS[:1])
        shown = self._try([USER, calling, _RESULT], [_TOOL] * self.shows_tools)
        return (self.shows_tools or self.shows_calls) and _RESULT.content in shown

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Mistral's templates insist on nine characters, whatever ids a client has."""
        calling = DetailedMessage("assistant", "", (_CALLS[0]._replace(id="call_" + "0" * 24),))
        return self.shows_calls and not self._try([USER, calling], self.any_tools, False)

    def _try(
        self, messages: Sequence[AnyMessage], tools: Sequence[Json] = (), prompting: bool = True
    ) -> str:
        try:
            return self.template.render([*map(_native, messages)], prompting, tools)
        except UnsupportedError:
            return ""

    def _offering(self, messages: Sequence[AnyMessage], tools: Sequence[Json]) -> list[AnyMessage]:
        listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        offer, (first, *rest) = OFFER.format(tools="\n".join(listed)), messages
        if first.role == "system":
            return [Message("system", f"{first.content}\n\n{offer}"), *rest]
        if self.shows_system:
            return [Message("system", offer), *messages]
        return [Message(first.role, f"{offer}\n\n{first.content}"), *rest]

    def _spelled(self, messages: Sequence[AnyMessage]) -> list[Json]:
        spelled: list[Json] = []
        previous = None
        for message in map(detailed, messages):
            if (message.tool_calls or message.tool_call_id) and self._needs_short_ids:
                calls = tuple(call._replace(id=_short(call.id)) for call in message.tool_calls)
                message = message._replace(
                    tool_calls=calls, tool_call_id=_short(message.tool_call_id)
                )
            if message.tool_calls and not self.shows_calls:
                text = with_calls(message.content, message.tool_calls)
                spelled.append(_native(message._replace(content=text, tool_calls=())))
            elif message.role == "tool" and not self.shows_results:
                text = f"<tool_response>\n{message.content}\n</tool_response>"
                if previous == "tool":
                    text = f"{spelled.pop()['content']}\n{text}"
                spelled.append(_plain(Message("user", text)))
            else:
                spelled.append(_native(message))
            previous = message.role
        return spelled


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest beginning that both have."""
    differing = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _short(call_id: str) -> str:
    return call_id if len(call_id) in (0, 9) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _plain(message: AnyMessage) -> Json:
    return {"role": message.role, "content": message.content}


def _native(message: AnyMessage) -> Json:
    """As transformers' users write it: arguments are objects, and an unused key is absent."""
    whole = detailed(message)
    calls = [
        {
            "id": call.id or f"call{number:05}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.loads(call.arguments)},
        }
        for number, call in enumerate(whole.tool_calls)
    ]
    optional = {
        "tool_calls": calls,
        "reasoning_content": whole.thinking,
        "tool_call_id": whole.tool_call_id,
        "name": whole.name,
    }
    return _plain(message) | {key: value for key, value in optional.items() if value}
