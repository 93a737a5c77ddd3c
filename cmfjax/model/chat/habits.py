"""What a skill saw in training, and so which requests it can take."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cmfjax._io.files import Json
from cmfjax._io.validation import Shape, check
from cmfjax.data.answers import Answer, read_response
from cmfjax.data.conversations import (
    Conversation,
    as_conversation,
    features,
    has_tool_turns,
    with_system,
)
from cmfjax.data.messages import Message, signatures
from cmfjax.data.rows import Row
from cmfjax.errors import UnsupportedError

VERSION = 1
FEATURES = {
    "system": "a system prompt",
    "turns": "earlier turns",
    "tools": "tools",
    "results": "a tool's result",
}


class _Stored(Shape):
    version: int
    system: str | None
    fixed_system: bool
    tools: dict[str, list[str]] | None
    calls: bool
    thinks: bool
    arguments: dict


@dataclass(frozen=True)
class Habits:
    features: frozenset[str] = frozenset()
    system: str | None = None
    """The system prompt for a request that has none."""
    fixed_system: bool = False
    """Whether it saw no other."""
    tools: dict[str, list[str]] | None = None
    """The signatures of tools that it knows by heart, so that no prompt lists them."""
    calls: bool = False
    thinks: bool = False
    arguments: Json = field(default_factory=dict)
    """The template arguments that it always runs under."""

    @classmethod
    def of(cls, rows: Sequence[Row], by_heart: bool = True) -> "Habits":
        """`by_heart` lets tools that every row offers be left out of the prompt."""
        requests = [as_conversation(row.request) for row in rows]
        answers = [read_response(row.response or "") for row in rows]
        systems = Counter(request.system for request in requests)
        system = None if None in systems or not systems else systems.most_common(1)[0][0]
        offers = {frozenset(request.tools) for request in requests}
        tools = {}
        if by_heart and len(offers) == 1:
            # A spreadsheet of calls lists no tools, so the calls are all that says which there are.
            tools = signatures(sorted(offers.pop())) or _called(answers)
        arguments = json.loads(_commonest([r.template_arguments for r in requests]) or "{}")
        thinks = any(answer.thinking for answer in answers)
        arguments = {"enable_thinking": thinks} | arguments
        calls = any(answer.tool_calls for answer in answers) or any(map(has_tool_turns, requests))
        return cls(
            frozenset(features(requests) | ({"tools"} if calls else set())),
            system,
            fixed_system=system is not None and len(systems) == 1,
            tools=tools or None,
            calls=calls,
            thinks=thinks or bool(arguments["enable_thinking"]),
            arguments=arguments,
        )

    @classmethod
    def from_json(cls, stored: object, seen: frozenset[str]) -> "Habits":
        if isinstance(stored, dict) and stored.get("version", VERSION) != VERSION:
            raise UnsupportedError(
                f"a skill's frame has version {stored['version']!r:.20}; upgrade cmfjax"
            )
        check(_Stored, stored, "origin.frame")
        assert isinstance(stored, dict)
        return cls(seen, **{key: stored[key] for key in _Stored.model_fields if key != "version"})

    def to_json(self) -> Json:
        return {"version": VERSION} | {k: v for k, v in vars(self).items() if k != "features"}

    def applied(self, request: Conversation) -> Conversation:
        """`request` as the skill's training rows had it."""
        request = as_conversation(with_system(request, self.system))
        return replace(request, tools=() if self.tools else request.tools, template_arguments="{}")

    def unseen(self, request: Conversation) -> str | None:
        """Something in `request` that the skill never saw, in words."""
        new, offered = features([request]) - self.features, signatures(request.tools)
        for feature in sorted(new):
            return FEATURES[feature]
        if self.fixed_system and request.system not in (None, self.system):
            return "this system prompt"
        if self.tools and offered and offered != self.tools:
            return "this set of tools"
        return None

    def objection(self, request: Conversation) -> str | None:
        """Why the skill cannot take `request`, and what to do about it."""
        offered = signatures(request.tools)
        for name, parameters in (self.tools or {}).items():
            if offered and offered.get(name) != parameters:
                return (
                    f"it may call {name}({', '.join(parameters)}), which the request does not "
                    "offer; offer that tool, or teach the skill with these"
                )
        if lasting := self.unseen(self.trimmed(request)):
            return f"it never saw {lasting}; teach it with examples that have one"
        if unseen := self.unseen(request):
            return f"it never saw {unseen}; pass --drop-unseen, or teach it with such examples"
        return None

    def trimmed(self, request: Conversation) -> Conversation:
        """`request` without what the skill never saw, wherever it can do without."""
        keeps_system = "system" in self.features and not self.fixed_system
        system = request.system if keeps_system else None
        turns = request.turns if "turns" in self.features else ()
        tools = request.tools if "tools" in self.features else ()
        if self.tools:
            known = (tool for tool in tools if signatures([tool]).keys() <= self.tools.keys())
            tools = tuple(known) or tools
        opening = () if system is None else (Message("system", system),)
        return replace(request, earlier=(*opening, *turns), tools=tools)


def _called(answers: Sequence[Answer]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for call in (call for answer in answers for call in answer.tool_calls):
        found.setdefault(call.name, set()).update(json.loads(call.arguments))
    return {name: sorted(parameters) for name, parameters in sorted(found.items())}


def _commonest(texts: Sequence[str]) -> str | None:
    return Counter(texts).most_common(1)[0][0] if texts else None
