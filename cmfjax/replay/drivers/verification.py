"""Verify: drive a run again from its journal, and compare every checkpoint."""

from dataclasses import dataclass
from itertools import pairwise

from cmfjax._io.files import Json
from cmfjax.replay import messages as m
from cmfjax.replay.journals.runs import Checkpoint, Run
from cmfjax.replay.scheduling.scheduler import step
from cmfjax.replay.state import State, same_state
from cmfjax.replay.values.comparison import Difference, first_difference, preview


@dataclass(frozen=True)
class Mismatch:
    superstep: int
    field: str | None
    """A path in the checkpoint's state, or None when a record is missing."""
    message: str


@dataclass(frozen=True)
class Verification:
    run_id: str
    matched: tuple[int, ...]
    """The superstep of each checkpoint that was reproduced."""
    state: State | None
    """The state at the last of them."""
    mismatch: Mismatch | None

    @property
    def verified(self) -> bool:
        return self.mismatch is None

    def to_json(self) -> Json:
        steps = [{"superstep": n, "verdict": "consistent", "ok": True} for n in self.matched]
        if found := self.mismatch:
            steps.append({"superstep": found.superstep, "verdict": found.message, "ok": False})
        elif self.state and self.state.outcome is None:
            steps.append({"superstep": self.state.superstep, "verdict": "unfinished", "ok": True})
        return {
            "run_id": self.run_id,
            "verified": self.verified,
            "status": self.state.status if self.state and self.verified else None,
            "first_difference": found and dict(vars(found)),
            "steps": steps,
        }


def verify(run: Run) -> Verification:
    """Nothing is executed: every effect is answered from the journal."""
    if run.unsupported:
        return Verification(run.run_id, (), None, Mismatch(0, None, run.unsupported))
    replay = _Replay(run)
    mismatch = replay.drive()
    matched = tuple(point.superstep for point in run.checkpoints[: replay.position])
    return Verification(run.run_id, matched, replay.confirmed, mismatch)


def holds_of(run: Run) -> frozenset[int]:
    """The supersteps after which the run came to rest."""
    canceled_at_rest = {
        before.superstep
        for before, after in pairwise(run.checkpoints)
        if before.superstep == after.superstep
        if after.cancel and not before.cancel and before.scheduler.get("phase") == "Idle"
    }
    return frozenset({*run.resumed_after, *run.paused_after, *canceled_at_rest})


def inbox_between(run: Run, first: int, end: int) -> list[m.Event]:
    return [*map(m.InputSeen, run.inbox[first : max(end, 0)])]


class _Replay:
    """The journal holds results. When readings, messages and a cancel came is in checkpoints."""

    def __init__(self, run: Run) -> None:
        self.run, self.position = run, 0
        self.state = State.initial(run.run_id, run.env.plan)
        self.confirmed: State | None = None
        self.reached: set[m.Key] = set()
        self.holds = holds_of(run)

    @property
    def next(self) -> Checkpoint | None:
        stored = self.run.checkpoints
        return stored[self.position] if self.position < len(stored) else None

    def drive(self) -> Mismatch | None:
        if (first := self.next) is None:
            return self._missing("the run has no checkpoint")
        events = self._begin(first, m.Start(self.run.input))
        while True:
            if self.state.record and self.state.superstep in self.holds:
                events.append(m.PauseRequested())
            self.state, commands = step(self.run.env, self.state, events)
            wave: list[m.Event] = []
            for command in commands:
                if isinstance(command, m.WriteCheckpoint):
                    if mismatch := self._compare(command.state):
                        return mismatch
                    continue
                self.reached.add(command.key)
                if command.executor.kind != "client":
                    if (outcome := self.run.effects.get(command.key)) is None:
                        return self._missing(f"the journal has no result for {command.key}")
                    wave.append(m.EffectResolved(command.key, outcome))
            if (target := self.next) is None:
                return self._ends_here(wave)
            if self.state.outcome is not None:
                return self._missing("the run finished, yet more checkpoints follow")
            if self.state.record is None:
                events = self._begin(target, m.Resumed())
            elif not (events := self._continue(target, wave or self._answers(target.scheduler))):
                waiting = min(pending.key for pending in self.state.pending_asks.values())
                return self._missing(f"the journal has no answer for {waiting}")

    def _begin(self, target: Checkpoint, event: m.Event) -> list[m.Event]:
        delivered = target.count("inputs_seen") - target.count("inbox")
        events = [m.ClockReading(target.opened_ms), event]
        if target.superstep == self.state.superstep:  # it ended without opening another
            cancel = [target.cancel] if target.cancel else []
            return [*events, *self._messages(target.count("inputs_seen")), *cancel]
        return [*events, *self._messages(delivered)]

    def _continue(self, target: Checkpoint, batch: list[m.Event]) -> list[m.Event]:
        # A cancel came with the superstep's last batch, which the count of records tells apart.
        if (cancel := target.cancel) and not self.state.cancel:
            results = sum(not isinstance(event, m.AskForwarded) for event in batch)
            grains = self.state.spent["journal_grains"] + 2 * results
            if grains >= target.count("spent", "journal_grains"):
                batch = [*batch, cancel]
        if not batch:
            return []
        messages = self._messages(target.count("inputs_seen")) if self.run.inbox else []
        return [m.ClockReading(target.closed_ms), *batch, *messages]

    def _messages(self, seen: int) -> list[m.Event]:
        return inbox_between(self.run, self.state.inputs_seen, seen)

    def _answers(self, stored: Json) -> list[m.Event]:
        later = stored.get("pending_asks")
        answers: list[m.Event] = []
        for call_id, pending in sorted(self.state.pending_asks.items()):
            still = later.get(call_id) if isinstance(later, dict) else None
            if isinstance(still, dict) and still.get("key") == pending.key.to_json(self.run.run_id):
                continue  # it was answered only after the next checkpoint
            if self.run.env.executors[pending.node_idx].kind == "subgraph":
                if pending.key in self.run.effects:
                    answers.append(m.AskForwarded(call_id))
            elif outcome := self.run.effects.get(pending.key):
                answers.append(m.ResponseSettled(call_id, outcome))
        return answers

    def _compare(self, state: State) -> Mismatch | None:
        if (stored := self.next) is None:
            return Mismatch(state.superstep, None, "the stored checkpoints end before this one")
        states = stored.scheduler, state.to_json()
        found = None if same_state(*states) else first_difference(*states)
        if not found and stored.superstep != state.superstep:
            found = Difference("superstep", stored.superstep, state.superstep)
        if found:
            values = f"stored {preview(found.stored)}, replayed {preview(found.replayed)}"
            return Mismatch(state.superstep, found.field, f"RUN-E009: {found.field}: {values}")
        self.position, self.confirmed = self.position + 1, state
        return None

    def _ends_here(self, wave: list[m.Event]) -> Mismatch | None:
        if self.state.outcome is not None:
            return None
        beyond = [key for key in self.run.effects if key not in self.reached]
        if wave or beyond or (self.state.record and self._answers_lead_on()):
            return self._missing("the stored checkpoints end here, and the journal goes on")
        return None

    def _answers_lead_on(self) -> bool:
        return bool(step(self.run.env, self.state, self._answers({}))[1])

    def _missing(self, message: str) -> Mismatch:
        return Mismatch(self.state.superstep, None, message)
