"""Shadow: rehearse recorded runs under another plan, answering every effect from the journal.

Nothing here can execute a tool or reach a store: it is given parsed runs, and no more.
"""

from collections import Counter
from dataclasses import dataclass, replace

from cmfjax._io.files import Json
from cmfjax.errors import UnsupportedError
from cmfjax.replay import messages as m
from cmfjax.replay.drivers.verification import holds_of, inbox_between
from cmfjax.replay.journals.runs import Recording, Run
from cmfjax.replay.plans.catalog import Catalog, Executor
from cmfjax.replay.plans.plan import Plan
from cmfjax.replay.scheduling.scheduler import step
from cmfjax.replay.state import SPENDING, State, same_state

OUT_OF_SUPPORT = "out_of_support"
MOST_STEPS = 100_000
VERDICTS = ("same", "better", "worse", OUT_OF_SUPPORT)


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    executors: tuple[Executor, ...]

    @classmethod
    def pinned(cls, plan: Plan, catalog: Catalog) -> "Candidate":
        if plan.unsupported:
            raise UnsupportedError(plan.unsupported)
        return cls(plan, catalog.pin(plan))

    def is_plan_of(self, run: Run) -> bool:
        return self.executors == run.env.executors and self.plan == run.env.plan


def shadow(recording: Recording, plan: Plan | str) -> Json:
    """How each run would have ended under a plan, or a stored plan's hash. In areev's format."""
    stored = plan if isinstance(plan, str) else recording.catalog.address_of(plan)
    plan = recording.catalog.plan_at(plan) if isinstance(plan, str) else plan
    candidate = Candidate.pinned(plan, recording.catalog)
    rows = [rehearse(run, candidate) for run in recording.runs]
    verdicts = Counter(row["verdict"] for row in rows)
    totals: Json = {"runs": len(rows)} | {name: verdicts[name] for name in VERDICTS}
    for side in ("incumbent", "candidate"):
        totals[f"{side}_completed"] = sum(row[f"{side}_outcome"] == "completed" for row in rows)
        totals[f"{side}_spent"] = {
            name: sum(row[f"{side}_spent"][name] for row in rows) for name in SPENDING
        }
    return {
        "candidate_plan": stored or plan.address,
        "candidate_is_draft": stored is None,
        "runs": rows,
        "totals": totals,
        **summarise(totals),
        "effect_dispatches": 0,
        "writes": 0,
    }


def summarise(totals: Json) -> Json:
    return {
        "no_worse": totals["runs"] > totals[OUT_OF_SUPPORT] and not totals["worse"],
        "out_of_support_fraction": totals[OUT_OF_SUPPORT] / max(totals["runs"], 1),
    }


def rehearse(run: Run, candidate: Candidate) -> Json:
    """One row of the report."""
    replay = _Rehearsal(run, candidate)
    note = run.unsupported if run.checkpoints else "no checkpoints — nothing to rehearse"
    note = note or replay.drive()
    outcome = OUT_OF_SUPPORT if replay.missing or run.unsupported else replay.state.status
    gain = (outcome == "completed") - (run.status == "completed")
    done = [used for used in replay.used if isinstance(used, m.Completed)]
    row = {
        "run_id": run.run_id,
        "incumbent_outcome": run.status,
        "candidate_outcome": outcome,
        "supersteps": replay.state.superstep,
        "effects_replayed": len(replay.used),
        OUT_OF_SUPPORT: [str(replay.missing)] if replay.missing else [],
        "incumbent_spent": dict(run.spent),
        "candidate_spent": {name: sum(getattr(used, name) for used in done) for name in SPENDING},
        "verdict": OUT_OF_SUPPORT if note else ("worse", "same", "better")[gain + 1],
    }
    if replay.own_plan:
        row["identity"] = {
            "checkpoints_compared": min(replay.position, len(run.checkpoints)),
            "consistent": replay.is_consistent and not run.unsupported,
        }
    return row | ({"note": note} if note else {})


class _Rehearsal:
    def __init__(self, run: Run, candidate: Candidate) -> None:
        self.run, self.own_plan = run, candidate.is_plan_of(run)
        self.env = replace(run.env, plan=candidate.plan, executors=candidate.executors)
        self.state = State.initial(run.run_id, candidate.plan)
        self.position = 0
        self.used: list[m.Outcome] = []
        self.missing: m.Key | None = None
        self.is_consistent = True
        """Whether each checkpoint that it wrote is the stored one."""
        self.holds = holds_of(run) if self.own_plan else run.resumed_after

    def drive(self) -> str | None:
        """Returns why the rehearsal left the journal's support, if it did."""
        batch: list[m.Event] = self._opening(m.Start(self.run.input))
        for _ in range(MOST_STEPS):
            batch += self._cancel()
            if self.state.record and self.state.superstep in self.holds:
                batch.append(m.PauseRequested())
            self.state, commands = step(self.env, self.state, batch)
            batch = []
            for command in commands:
                if isinstance(command, m.WriteCheckpoint):
                    self._compare(command.state)
                elif command.executor.kind != "client":
                    if (outcome := self._use(command.key, command.executor)) is None:
                        self.missing = command.key
                        return (
                            f"effect {command.key} has no journaled result under the candidate "
                            "— out of support"
                        )
                    batch.append(m.EffectResolved(command.key, outcome))
            if self.state.outcome is not None:
                return None
            if self.state.record is None:
                batch = self._opening(m.Resumed())
                continue
            if not batch:
                batch, unanswered = self._answers()
                if unanswered and not (batch and self._cancel()):
                    self.missing = unanswered
                    return f"ask {unanswered} was never answered in the journal — out of support"
            batch = [self._reading(opening=False), *batch, *self._messages(opening=False)]
        return f"the rehearsal did not end in {MOST_STEPS:,} steps"

    def _compare(self, state: State) -> None:
        stored = self.run.checkpoints[self.position : self.position + 1]
        self.position += 1
        if self.own_plan and self.is_consistent:
            self.is_consistent = any(
                point.superstep == state.superstep and same_state(point.scheduler, state.to_json())
                for point in stored
            )

    def _opening(self, event: m.Event) -> list[m.Event]:
        return [self._reading(opening=True), event, *self._messages(opening=True)]

    def _messages(self, opening: bool) -> list[m.Event]:
        """Only the run's own plan is known to meet them where the run did."""
        if not self.own_plan or self.position >= len(self.run.checkpoints):
            return []
        point = self.run.checkpoints[self.position]
        opens_another = opening and point.superstep != self.state.superstep
        seen = point.count("inputs_seen") - (point.count("inbox") if opens_another else 0)
        return inbox_between(self.run, self.state.inputs_seen, seen)

    def _reading(self, opening: bool) -> m.ClockReading:
        """Readings follow the position of the checkpoint, and stop at the last one."""
        stored = self.run.checkpoints
        if self.position >= len(stored):
            return m.ClockReading(stored[-1].closed_ms)
        point = stored[self.position]
        return m.ClockReading(point.opened_ms if opening else point.closed_ms)

    def _cancel(self) -> list[m.Event]:
        """Other plans meet the cancel at the same superstep; the run's own, at the same wave."""
        point = self.run.first_canceled
        if point is None or point.cancel is None or self.state.superstep < point.superstep:
            return []
        early = self.own_plan and 2 * len(self.used) < point.count("spent", "journal_grains")
        return [] if early else [point.cancel]

    def _supports(self, key: m.Key, executor: Executor) -> bool:
        """A result answers only for the tool that produced it."""
        recorded = self.run.executors.get(key.node)
        if recorded and recorded.kind == "abstract" and key.kind == "tool":
            recorded = self.run.env.offered(key.node).get(executor.tool_name)
        return key in self.run.effects and recorded == executor

    def _use(self, key: m.Key, executor: Executor) -> m.Outcome | None:
        outcome = self.run.effects[key] if self._supports(key, executor) else None
        if outcome is not None:
            self.used.append(outcome)
        return outcome

    def _answers(self) -> tuple[list[m.Event], m.Key | None]:
        answers: list[m.Event] = []
        unanswered = None
        for call_id, (key, node, _) in sorted(self.state.pending_asks.items()):
            executor = self.env.executors[node]
            if executor.kind == "subgraph" and self._supports(key, executor):
                answers.append(m.AskForwarded(call_id))
            elif outcome := self._use(key, executor):
                answers.append(m.ResponseSettled(call_id, outcome))
            else:
                unanswered = key
        return answers, unanswered
