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
from cmfjax.data.manners import is_manner, task_words
from cmfjax.data.messages import signatures
from cmfjax.data.rows import Row
from cmfjax.errors import UnsupportedError
from cmfjax.model.chat.systems import Systems

VERSION = 2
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
    systems: Systems | None = None
    answers: dict | None = None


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
    systems: Systems | None = None
    """None if version 1 stored the skill."""
    schema: Json | None = None
    """What `schemas.learn` found in its answers."""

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
            systems=Systems.of([r.system for r in requests if r.system is not None], len(rows)),
        )

    @classmethod
    def from_json(cls, stored: object, seen: frozenset[str]) -> "Habits":
        if isinstance(stored, dict) and stored.get("version", VERSION) not in (1, VERSION):
            raise UnsupportedError(
                f"a skill's frame has version {stored['version']!r:.20}; upgrade cmfjax"
            )
        fields = {**vars(check(_Stored, stored, "origin.frame"))}
        del fields["version"]
        return cls(seen, schema=fields.pop("answers"), **fields)

    @property
    def is_structured(self) -> bool:
        """Whether its answers are JSON or calls, which the schema brings to an end."""
        return self.schema is not None and "words" not in self.schema

    def to_json(self) -> Json:
        own = {name: getattr(self, name, None) for name in _Stored.model_fields}
        systems = self.systems and self.systems.model_dump()
        return own | {"version": VERSION, "systems": systems, "answers": self.schema}

    def applied(self, request: Conversation) -> Conversation:
        """`request` as the skill's training rows had it."""
        request = as_conversation(with_system(self._without_manner(request), self.system))
        return replace(request, tools=() if self.tools else request.tools, template_arguments="{}")

    def knows(self, system: str) -> bool:
        if self.systems:
            return self.systems.include(system)
        # With no record of them, it can be trusted only with one that names no task.
        saw_several = "system" in self.features and not self.fixed_system
        return system == self.system or (saw_several and not task_words(system))

    def _without_manner(self, request: Conversation) -> Conversation:
        """It changes no answer, and the skill was gated without it."""
        if request.system is None or self.knows(request.system) or not is_manner(request.system):
            return request
        return replace(request, earlier=request.turns)

    def unseen(self, request: Conversation) -> str | None:
        """Something in `request` that the skill never saw, and that may change the answer."""
        request = self._without_manner(request)
        new, offered = features([request]) - self.features, signatures(request.tools)
        for feature in sorted(new):
            return FEATURES[feature]
        if request.system is not None and not self.knows(request.system):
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
            return f"it never saw {unseen}; teach it with such examples, or pass --drop-unseen"
        return None

    def trimmed(self, request: Conversation) -> Conversation:
        """`request` without what the skill never saw, wherever it can do without."""
        knows = request.system is not None and self.knows(request.system)
        earlier = request.earlier[:knows] + (request.turns if "turns" in self.features else ())
        tools = request.tools if "tools" in self.features else ()
        if self.tools:
            known = (tool for tool in tools if signatures([tool]).keys() <= self.tools.keys())
            tools = tuple(known) or tools
        return replace(request, earlier=earlier, tools=tools)


def _called(answers: Sequence[Answer]) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for call in (call for answer in answers for call in answer.tool_calls):
        found.setdefault(call.name, set()).update(json.loads(call.arguments))
    return {name: sorted(parameters) for name, parameters in sorted(found.items())}


def _commonest(texts: Sequence[str]) -> str | None:
    return Counter(texts).most_common(1)[0][0] if texts else None
