"""The live runner: Python callables under the scheduler, with every effect journaled."""

import copy
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from cmfjax._io.files import Json, StrPath, exclusive, explain_os_errors, sha256_json
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.replay import messages as m
from cmfjax.replay.drivers.outcomes import as_json, completed, completed_turn, failed
from cmfjax.replay.drivers.verification import verify
from cmfjax.replay.journals.runs import outcome_fields, read_outcome
from cmfjax.replay.journals.store import Store, open_store
from cmfjax.replay.plans.catalog import Catalog
from cmfjax.replay.plans.plan import Plan, PlanError
from cmfjax.replay.scheduling.scheduler import PARKED_ASKS, step
from cmfjax.replay.state import MANIFEST_LIMITS, SPENDING, Budgets, Env, ModelLimits, State
from cmfjax.replay.values.comparison import canonical, first_difference, is_count
from cmfjax.replay.values.schemas import unchecked_keywords

_MAX_DEPTH = 16


@dataclass(frozen=True)
class Ask:
    """In place of a callable: the run parks at this node until `Runner.respond` answers."""


@dataclass(frozen=True)
class StrictTool:
    """A callable whose arguments, when a model gives them, must fit a JSON Schema."""

    call: Callable[[Any], Any]
    input_schema: Json
    description: str = ""

    def __post_init__(self) -> None:
        if not callable(self.call) or not isinstance(self.input_schema, dict):
            raise InputError("a StrictTool takes a callable, and a JSON Schema as a dict")
        if unchecked := sorted(unchecked_keywords(self.input_schema)):
            raise InputError(
                f"a StrictTool cannot check {', '.join(unchecked)}; write the schema out without "
                "them, or check the arguments in the tool"
            )

    def __call__(self, arguments: Any) -> Any:
        return self.call(arguments)


Tool: TypeAlias = Callable[[Any], Any] | Ask | Plan


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


class Runner:
    """Runs plans against the journal at `path`, which is created if need be.

    `tools` maps a node's name to a callable from the context to a JSON result, an `Ask`, or the
    `Plan` of a subgraph. An exception in `failures` is journaled as a failed attempt. Any other
    passes through as a crash would, and the effect runs again on resume.

    `model` drives the nodes that have no tool. It gets a turn, `{"messages", "tools",
    "max_tokens"}`, and returns text, or `{"text", "tool_calls": [{"id", "name", "arguments"}]}`.

    A turn's first message is `{"instruction", "state"}`, and its tools are those of the plan's
    other nodes. A turn without calls ends the node. A tool's failure goes back to the model, an
    unknown tool gets one correction, and an exception repeats the turn.

    Effects run one at a time, and one runner holds a journal. A resume with another plan, input or
    budget is refused. `cancel` works from any process.
    """

    def __init__(
        self,
        path: StrPath,
        tools: Mapping[str, Tool],
        *,
        failures: tuple[type[Exception], ...] = (Exception,),
        clock: Callable[[], int] = _now_ms,
        model: Callable[[Json], Any] | None = None,
    ) -> None:
        self._path, self._tools = Path(path), dict(tools)
        self._failures, self._clock, self._model = failures, clock, model

    def run(
        self,
        plan: Plan,
        run_id: str,
        input: Any = None,
        *,
        budgets: Budgets | None = None,
        ask_ttl_sec: int | None = None,
        model_limits: ModelLimits | None = None,
    ) -> State:
        """Start the run, or resume it, and return when it has finished or is parked on asks."""
        if ask_ttl_sec is not None and not is_count(ask_ttl_sec):
            raise InputError(f"ask_ttl_sec must be a whole number from 0 up, not {ask_ttl_sec!r}")
        try:
            value = as_json({} if input is None else input)
        except ValueError as error:
            raise InputError(f"the input of run '{run_id}' is {error}") from None
        catalog = self._catalog(plan)
        self._check_runnable(plan, catalog, 0)
        limits = budgets or Budgets(), ask_ttl_sec, model_limits or ModelLimits()
        env = Env(plan, catalog.pin(plan), *limits, catalog.tools)
        with self._locked(), open_store(self._path, writable=True) as store:
            return _Live(self, store, catalog, env, (run_id,)).drive(value)

    def respond(self, ask: Json, answer: Any, *, refuse: bool = False) -> None:
        """Answer one of `State.asks`. The next `run` goes on from it."""
        try:
            outcome: m.Outcome = completed(answer)
        except ValueError as error:
            raise InputError(f"the answer to {ask['node']} is {error}") from None
        if refuse:
            outcome = failed("user_aborted", canonical(as_json(answer)))
        if _expired(ask, self._clock()):
            raise InputError(f"the ask of {ask['node']} has expired; resume the run")
        with open_store(self._path, writable=True) as store:
            intent = store.record(ask["tool_call_id"], resolved=False)
            if intent is None:
                raise InputError(f"{self._path} holds no ask {ask['tool_call_id']}")
            if not store.append([_result_record(intent, outcome, self._clock())]):
                raise InputError(f"the ask of {ask['node']} has been answered already")

    def cancel(self, run_id: str, reason: str = "", principal: str = "user") -> None:
        """Running effects finish and nothing new starts. Any thread or process may call this."""
        with open_store(self._path, writable=True) as store:
            if store.manifest(run_id) is None:
                raise InputError(f"{self._path} holds no run '{run_id}'")
            store.request_cancel(run_id, principal, reason)

    def _catalog(self, plan: Plan) -> Catalog:
        tools, workflows = {}, {plan.address: plan.to_json()}
        for name, tool in self._tools.items():
            definition: Json = {"tool_name": name, "executor_kind": "host"}
            if isinstance(tool, Plan):
                definition |= {"executor_kind": "subgraph", "plan": tool.address}
                workflows[tool.address] = tool.to_json()
            elif isinstance(tool, Ask):
                definition["executor_kind"] = "client"
            elif isinstance(tool, StrictTool):
                definition |= {"strict": True, "input_schema": tool.input_schema}
                definition["tool_description"] = tool.description
            elif not callable(tool):
                raise InputError(f"the tool '{name}' must be a callable, an Ask() or a Plan")
            tools[sha256_json(definition)] = definition
        return Catalog(tools, workflows)

    def _check_runnable(self, plan: Plan, catalog: Catalog, depth: int) -> None:
        if plan.unsupported:
            raise UnsupportedError(plan.unsupported)
        for node, executor in zip(plan.nodes, catalog.pin(plan), strict=True):
            if executor.kind == "abstract" and self._model is None:
                raise UnsupportedError(
                    f"RUN-E006: node '{node}' has no tool; give the runner a tool of that name, "
                    "or a model to drive it"
                )
            if executor.kind == "subgraph":
                if depth == _MAX_DEPTH:
                    raise PlanError(f"subgraphs nest more than {_MAX_DEPTH} deep at '{node}'")
                self._check_runnable(catalog.subplan(executor), catalog, depth + 1)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        path = self._path.with_name(self._path.name + ".lock")
        with explain_os_errors("create", path):
            lock = path.open("a")
        with lock, exclusive(lock, f"{self._path} is locked: another runner is using it"):
            yield


@dataclass(frozen=True)
class _Live:
    """One run, between one call of `Runner.run` and its return."""

    runner: Runner
    store: Store
    catalog: Catalog
    env: Env
    lineage: tuple[str, ...]
    """This run's id, then its parent's, and so on."""

    @property
    def run_id(self) -> str:
        return self.lineage[0]

    def drive(self, value: Any) -> State:
        events: list[m.Event] = []
        if (state := self._recover(value)) is None:
            state, events = State.initial(self.run_id, self.env.plan), [m.Start(value)]
        elif state.record is None:
            events = [m.Resumed()]
        while state.outcome is None:
            cancel = [] if state.cancel else self._cancel()
            if not (events := (events or self._answers(state, not cancel)) + cancel):
                break
            reading = m.ClockReading(self.runner._clock())
            state, commands = step(self.env, state, [reading, *events])
            self.store.append([self._record(command, state) for command in commands])
            events = [
                m.EffectResolved(command.key, self._perform(command))
                for command in commands
                if isinstance(command, m.Effect) and command.executor.kind != "client"
            ]
        return state

    def _recover(self, value: Any) -> State | None:
        """The state at the last checkpoint, rebuilt from the journal and so checked against it."""
        manifest = self._manifest(value)
        if (stored := self.store.manifest(self.run_id)) is None:
            self.store.add_run(manifest, next(iter(self.lineage[1:]), None), self.catalog)
            return None
        if changed := first_difference(stored, manifest):
            raise InputError(
                f"run '{self.run_id}' was started with another {changed.field}; "
                "resume it as it was, or choose a new run id"
            )
        [run] = self.store.read(self.run_id).runs
        checked = verify(run)
        if (found := checked.mismatch) and len(checked.matched) < len(run.checkpoints):
            raise FormatError(
                f"the journal of run '{self.run_id}' is damaged at superstep {found.superstep}: "
                f"{found.message}"
            )
        return checked.state

    def _manifest(self, value: Any) -> Json:
        plan, limits = self.env.plan, self.env.model_limits
        changed = {
            theirs: getattr(limits, ours)
            for theirs, ours in MANIFEST_LIMITS.items()
            if getattr(limits, ours) != getattr(ModelLimits, ours)
        }
        return changed | {
            "run_id": self.run_id,
            "plan_hash": plan.address,
            "input": value,
            "budgets": asdict(self.env.budgets),
            "ask_ttl_sec": self.env.ask_ttl_sec,
            "reducers": dict(plan.reducers),
            "pinned": [
                {"node": node, "executor": e.kind, "tool_name": e.tool_name, "tool_hash": e.address}
                for node, e in zip(plan.nodes, self.env.executors, strict=True)
            ],
        }

    def _cancel(self) -> list[m.Event]:
        request = next(filter(None, map(self.store.cancel, self.lineage)), None)
        return [m.CancelSeen(*request)] if request else []

    def _answers(self, state: State, may_forward: bool) -> list[m.Event]:
        settled: list[m.Event] = []
        forwarded: list[m.Event] = []
        for call_id, (key, node, ask) in sorted(state.pending_asks.items()):
            expired = _expired(ask, self.runner._clock())
            if self.env.executors[node].kind == "subgraph":
                begun = self.store.record(key.call_id(self.run_id), resolved=False)
                if begun or (may_forward and (expired or self._result(call_id))):
                    forwarded.append(m.AskForwarded(call_id))
                continue
            if expired:
                self._resolve(key, failed("timeout", "client ask expired"))
            if outcome := self._result(call_id):
                settled.append(m.ResponseSettled(call_id, outcome))
        return settled + forwarded

    def _result(self, call_id: str) -> m.Outcome | None:
        record = self.store.record(call_id, resolved=True)
        return read_outcome(record) if record else None

    def _resolve(self, key: m.Key, outcome: m.Outcome) -> None:
        intent = self.store.record(key.call_id(self.run_id), resolved=False)
        assert intent is not None
        self.store.append([_result_record(intent, outcome, self.runner._clock())])

    def _perform(self, effect: m.Effect) -> m.Outcome:
        if outcome := self._result(effect.key.call_id(self.run_id)):
            return outcome
        is_subgraph = effect.executor.kind == "subgraph"
        outcome = self._run_child(effect) if is_subgraph else self._call(effect)
        self._resolve(effect.key, outcome)
        return outcome

    def _call(self, effect: m.Effect) -> m.Outcome:
        is_turn = effect.key.kind == "llm"
        tool = self.runner._model if is_turn else self.runner._tools[effect.executor.tool_name]
        assert callable(tool)
        given = copy.deepcopy(self._turn(effect) if is_turn else effect.input)
        try:
            returned = tool(given)
        except self.runner._failures as error:
            cause = "timeout" if isinstance(error, TimeoutError) else "executor_error"
            return failed(cause, f"{type(error).__name__}: {error}")
        try:
            return (completed_turn if is_turn else completed)(returned)
        except ValueError as error:
            # A turn that failed in passing is repeated, and this one would only fail again.
            return failed("unknown" if is_turn else "executor_error", f"the result is {error}")

    def _turn(self, effect: m.Effect) -> Json:
        node, tools = effect.key.node, []
        for name, executor in () if "fold" in effect.input else self.env.offered(node).items():
            known = self.env.tools[executor.address]
            schema = known.get("input_schema", {"type": "object"})
            description = known.get("tool_description", "")
            tools.append({"name": name, "description": description, "input_schema": schema})
        settings = {
            "max_tokens": self.env.model_limits.max_tokens,
            **self.env.plan.llm.get(node, {}),
        }
        return settings | {"messages": effect.input["messages"], "tools": tools}

    def _run_child(self, effect: m.Effect) -> m.Outcome:
        plan, key = self.catalog.subplan(effect.executor), effect.key
        name = f"{self.run_id}\0{key.node}\0".encode() + key.attempt.to_bytes(4, "big")
        child_id = f"{self.run_id}~{hashlib.sha256(name).hexdigest()[:16]}"
        env = replace(self.env, plan=plan, executors=self.catalog.pin(plan))
        child = replace(self, env=env, lineage=(child_id, *self.lineage)).drive(effect.input)
        if child.outcome is None:
            return completed({PARKED_ASKS: child.asks})
        if child.status != "completed":
            return failed("unknown", f"subgraph {child_id} ended as {canonical(child.outcome)}")
        return completed(m.Completed(child.context, 0, *(child.spent[n] for n in SPENDING)))

    def _record(self, command: m.Command, state: State) -> Json:
        common = {"run_id": self.run_id, "created_at": state.clock_ms}
        if isinstance(command, m.WriteCheckpoint):
            context = {"scheduler": command.state.to_json(), "decisions": command.decisions}
            superstep = command.state.superstep
            return common | {"checkpoint": True, "superstep": superstep, "context": context}
        key = command.key
        return common | {
            "task_path": key.task_path,
            "node": key.node,
            "attempt": key.attempt,
            "effect_seq": key.effect_seq,
            "effect_kind": key.kind,
            "superstep": state.superstep,
            "tool_call_id": key.call_id(self.run_id),
            "tool_name": command.executor.tool_name,
            "status": "pending",
            "input": command.input,
        }


def _expired(ask: Json, now_ms: int) -> bool:
    return ask["expires_at_sec"] is not None and now_ms // 1000 > ask["expires_at_sec"]


def _result_record(intent: Json, outcome: m.Outcome, now_ms: int) -> Json:
    kept = {name: value for name, value in intent.items() if name != "input"}
    return kept | outcome_fields(outcome) | {"created_at": now_ms}
