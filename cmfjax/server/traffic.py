"""Writing the opt-in log of replies, and of feedback on them."""

import json
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from cmfjax._io.appending import append_line, last_line_from
from cmfjax._io.files import Json
from cmfjax.data.traffic import VERSION, Feedback
from cmfjax.errors import CmfjaxError
from cmfjax.routing import Decision

_log = logging.getLogger("cmfjax.server")


@dataclass
class Entry:
    """What is known so far of one request."""

    id: str
    request: Json
    prompt: str = ""
    decision: Decision | None = None
    skill: str | None = None
    """The name of the skill that took it, or that it was nearest to."""
    shadow_target: str | None = None
    answered_by: str | None = None
    answer: str | None = None
    finish_reason: str | None = None
    is_recorded: bool = False
    time: int = field(default_factory=lambda: int(time.time()))

    def to_json(self) -> Json:
        """The id comes first, by which `TrafficLog.add_feedback` finds the line."""
        choice = self.decision and self.decision.choice
        names = ("id", "time", "prompt", "request", "answer", "answered_by", "finish_reason")
        own = {name: getattr(self, name) for name in (*names, "skill")}
        own |= {"shadow_target": self.shadow_target} if self.shadow_target else {}
        return own | {
            "src": self.decision.target if self.decision else "backbone",
            "confidence": choice.confidence if choice else None,
            "version": VERSION,
        }


@dataclass(frozen=True)
class TrafficLog:
    path: Path

    def __post_init__(self) -> None:
        append_line(self.path, None)

    def add(self, entry: Entry) -> None:
        try:
            append_line(self.path, entry.to_json())
        except CmfjaxError as error:  # a full disk must not cost a client its reply
            _log.error("a request was not logged: %s", error)

    def add_feedback(self, feedback: Feedback) -> Json | None:
        """Once it is on disk, the row of the reply. None, and nothing is kept, if there is none."""
        line = last_line_from(self.path, json.dumps({"id": feedback.id})[:-1].encode() + b",")
        if line is None:
            return None
        append_line(self.path, feedback.to_json(), durable=True)
        return json.loads(line)
