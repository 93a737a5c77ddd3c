"""A verdict as xlog's records: one result for each canary, and the evidence for a refusal."""

import struct
from dataclasses import astuple, dataclass

import jax
import numpy as np

from cmfjax.training.canaries import Canary, Verdict
from cmfjax.training.metrics import Availability, Reason
from cmfjax.training.strict.fields import NO_DIGEST, require
from cmfjax.training.strict.records import CANARY, SELECTION
from cmfjax.training.strict.roster import Roster
from cmfjax.training.strict.words import from_words

_ABI = 1


@dataclass(frozen=True)
class CanaryResult:
    canary: Canary
    row: int
    availability: Availability
    reason: Reason
    measurement: float
    memory_used: int
    work_used: int
    identity: bytes
    """The frozen canary's, so that a result cannot pass for another roster's."""

    def to_bytes(self) -> bytes:
        return struct.pack("<5Qd2Q32s", _ABI, *astuple(self))


@dataclass(frozen=True)
class Refusal:
    """The canary whose reason took precedence. After an accepted update, every field is zero."""

    reason: Reason = Reason.NONE
    canary: Canary = Canary.NONE
    row: int = 0
    measurement: float = 0.0
    lower: float = 0.0
    upper: float = 0.0
    memory_used: int = 0
    memory_limit: int = 0
    work_used: int = 0
    work_limit: int = 0
    identity: bytes = NO_DIGEST
    selection_identity: bytes = NO_DIGEST
    """The identity of the view at the cursor."""

    def to_bytes(self) -> bytes:
        return struct.pack("<4Q3d4Q32s32s", _ABI, *astuple(self))


def _in_float64(roster: Roster, canary: Canary, measured: float, memory: int, work: int) -> float:
    """Shares are counts over a known total, so the device's float32 has lost nothing of them."""
    if canary == Canary.LOGIT_DRIFT:
        return measured
    if canary == Canary.RESOURCE_LIMITS:
        rule = roster.rules[canary - 1]
        return max(float(memory) / float(rule.memory_limit), float(work) / float(rule.work_limit))
    asked = len(roster.answers)
    if canary == Canary.RETAINED_BEHAVIOR:
        labels = np.asarray(roster.columns.retention_labels)[roster.canary_rows[canary - 1]]
        asked = int((labels >= 0).sum())
    return float(np.rint(measured * asked)) / asked  # rint keeps the sign of -0.0


def canary_results(roster: Roster, verdict: Verdict) -> tuple[CanaryResult, ...]:
    """The five results of one update. Reads from the device."""
    require(not np.ndim(verdict.reason), "the verdict is of several updates; index it first")
    found, memory, work = jax.device_get(verdict.findings), verdict.memory, verdict.work
    used, results = (from_words(memory), from_words(work)), []
    for index, record in enumerate(np.asarray(roster.canaries)):
        canary, availability = Canary(index + 1), Availability(int(found.availability[index]))
        measured = float(found.measurement[index])
        if availability == Availability.OBTAINED:
            measured = _in_float64(roster, canary, measured, *used)
        state = availability, Reason(int(found.reason[index])), measured
        identity = CANARY.get(record, "identity").tobytes()
        results.append(CanaryResult(canary, roster.canary_rows[index], *state, *used, identity))
    return tuple(results)


def refusal_of(roster: Roster, verdict: Verdict, selection: jax.Array) -> Refusal:
    """Why one update was refused. `selection` is its `ports.selection`. Reads from the device."""
    results = canary_results(roster, verdict)
    reason, canary = Reason(int(verdict.reason)), Canary(int(verdict.canary))
    if reason == Reason.NONE:
        return Refusal()
    view = SELECTION.get(np.asarray(selection), "identity").tobytes()
    if canary == Canary.NONE:
        return Refusal(reason, selection_identity=view)
    result, rule = results[canary - 1], roster.rules[canary - 1]
    measured = result.row, result.measurement, rule.lower, rule.upper
    used = result.memory_used, rule.memory_limit, result.work_used, rule.work_limit
    return Refusal(reason, canary, *measured, *used, result.identity, view)
