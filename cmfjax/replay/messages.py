"""What goes into the scheduler (events) and what comes out (commands)."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from cmfjax._io.files import Json
from cmfjax.replay.plans.catalog import Executor
from cmfjax.replay.state import Key, State

__all__ = [
    "AskForwarded",
    "CancelSeen",
    "ClockReading",
    "Completed",
    "Effect",
    "EffectResolved",
    "Failed",
    "InputSeen",
    "Key",
    "PauseRequested",
    "ResponseSettled",
    "Resumed",
    "Start",
    "WriteCheckpoint",
]


@dataclass(frozen=True)
class Completed:
    """A successful effect. A tool may return one of these to report what it spent."""

    result: Any
    journal_bytes: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd_micros: int = 0


@dataclass(frozen=True)
class Failed:
    cause: str
    """`timeout`, `executor_error`, `user_aborted` or `unknown`."""
    detail: str
    journal_bytes: int = 0

    @property
    def retryable(self) -> bool:
        return self.cause in ("timeout", "executor_error")

    def __str__(self) -> str:
        return f"{self.cause.title().replace('_', '')}: {self.detail}"


Outcome: TypeAlias = Completed | Failed


@dataclass(frozen=True)
class ClockReading:
    unix_ms: int


@dataclass(frozen=True)
class Start:
    input: Any


@dataclass(frozen=True)
class EffectResolved:
    key: Key
    outcome: Outcome


@dataclass(frozen=True)
class ResponseSettled:
    call_id: str
    outcome: Outcome


@dataclass(frozen=True)
class AskForwarded:
    """A parked subgraph can go on."""

    call_id: str


@dataclass(frozen=True)
class CancelSeen:
    principal: str
    reason: str


@dataclass(frozen=True)
class InputSeen:
    message: Any


@dataclass(frozen=True)
class PauseRequested:
    """In this call, stop rather than open a superstep."""


@dataclass(frozen=True)
class Resumed:
    """The time since the state's last reading was spent stopped, and not working."""


Event: TypeAlias = (
    ClockReading
    | Start
    | EffectResolved
    | ResponseSettled
    | AskForwarded
    | CancelSeen
    | InputSeen
    | PauseRequested
    | Resumed
)


@dataclass(frozen=True)
class Effect:
    """Journal the intent, then run it, unless it is an ask, which someone else answers."""

    key: Key
    executor: Executor
    input: Any


@dataclass(frozen=True)
class WriteCheckpoint:
    """Store this state: a superstep closed, new asks await answers, or the run finished."""

    state: State
    decisions: Json


Command: TypeAlias = Effect | WriteCheckpoint
