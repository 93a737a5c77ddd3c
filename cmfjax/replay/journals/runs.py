"""Recorded runs, read from the JSON layout of areev's records. Errors name the place."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from cmfjax._io.files import Json
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.replay.messages import CancelSeen, Completed, Failed, Key, Outcome
from cmfjax.replay.plans.catalog import Catalog, Executor
from cmfjax.replay.plans.plan import Plan, PlanError, check_reducers
from cmfjax.replay.state import MANIFEST_LIMITS, SPENDING, Budgets, Env, ModelLimits, outcome_label
from cmfjax.replay.values.comparison import is_count, preview

VERSION = 1
_KINDS = {dict: "an object", list: "an array", str: "text", int: "a whole number from 0 up"}
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Checkpoint:
    superstep: int
    opened_ms: int
    closed_ms: int
    resumed: bool
    scheduler: Json
    """The stored state. It is what verify doubts, so read it without trusting its shape."""

    def count(self, *path: str) -> int:
        value: Any = self.scheduler
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return len(value) if isinstance(value, list) else value if is_count(value) else 0

    @property
    def cancel(self) -> CancelSeen | None:
        match self.scheduler.get("cancel"):
            case [str(principal), str(reason)]:
                return CancelSeen(principal, reason)
        return None

    @property
    def status(self) -> str:
        phase = self.scheduler.get("phase")
        return outcome_label(phase.get("Finished")) if isinstance(phase, dict) else "open"


@dataclass(frozen=True)
class Run:
    run_id: str
    plan_hash: str
    env: Env
    input: Any
    effects: Mapping[Key, Outcome | None]
    """None for an effect that was begun and has no result."""
    checkpoints: tuple[Checkpoint, ...]
    inbox: tuple[Any, ...]
    paused_after: frozenset[int]
    unsupported: str | None = None
    """Why the scheduler cannot follow this run."""

    @property
    def status(self) -> str:
        return self.checkpoints[-1].status if self.checkpoints else "open"

    @cached_property
    def executors(self) -> Mapping[str, Executor]:
        return dict(zip(self.env.plan.nodes, self.env.executors, strict=True))

    @cached_property
    def spent(self) -> Mapping[str, int]:
        done = [outcome for outcome in self.effects.values() if isinstance(outcome, Completed)]
        return {name: sum(getattr(outcome, name) for outcome in done) for name in SPENDING}

    @cached_property
    def resumed_after(self) -> frozenset[int]:
        """The supersteps after which the run stood still, paused or killed, and then went on."""
        return frozenset(point.superstep - 1 for point in self.checkpoints if point.resumed)

    @cached_property
    def first_canceled(self) -> Checkpoint | None:
        return next((point for point in self.checkpoints if point.cancel), None)

    @cached_property
    def model_driven(self) -> list[str]:
        """The nodes for which a model was called."""
        return sorted({key.node for key in self.effects if key.kind != "tool"})


@dataclass(frozen=True)
class Recording:
    """Runs, oldest first, with the tools and plans that they name."""

    catalog: Catalog
    runs: tuple[Run, ...]
    plan_hash: str | None
    """The plan that the recording is chiefly about."""

    @classmethod
    def from_json(cls, body: Any, source: str = "the recording") -> "Recording":
        try:
            return _read_recording(body)
        except _Malformed as error:
            raise FormatError(f"{source}: {error}") from None

    def newest(self, limit: int | None = None, plan_hash: str | None = None) -> "Recording":
        """The last `limit` runs of one plan."""
        if limit is not None and limit < 1:
            raise InputError(f"the number of runs must be at least 1, not {limit}")
        plan_hash = plan_hash or self.plan_hash
        runs = [run for run in self.runs if run.plan_hash == plan_hash]
        if not runs:
            known = ", ".join(dict.fromkeys(run.plan_hash for run in self.runs)) or "none"
            raise InputError(f"there is no run of the plan {plan_hash}; plans with runs: {known}")
        return Recording(self.catalog, tuple(runs[-limit:] if limit else runs), plan_hash)


class _Malformed(Exception):
    pass


def _get(record: Any, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    if not isinstance(record, dict):
        raise _Malformed(f"expected an object with {name}, and found {preview(record)}")
    value = record.get(name)
    if isinstance(value, kind) and (kind is not int or (type(value) is int and value >= 0)):
        return value
    if value is not None:
        raise _Malformed(f"{name} must be {_KINDS[kind]}, not {preview(value)}")
    if default is _REQUIRED:
        raise _Malformed(f"{name} is missing")
    return default


def _read_each(items: Any, place: str, read: Any) -> list[Any]:
    values: list[Any] = []
    try:
        for item in items:
            values.append(read(item))
    except _Malformed as error:
        raise _Malformed(f"{place}[{len(values)}]: {error}") from None
    return values


def _read_recording(body: Any) -> Recording:
    if (version := _get(body, "version", int, VERSION)) != VERSION:
        raise _Malformed(f"it has version {version}, and this cmfjax reads version {VERSION}")
    tools, workflows = _get(body, "tools", dict, {}), dict(_get(body, "workflows", dict, {}))
    _read_each(tools.values(), "tools", lambda tool: _get(tool, "tool_name", str))
    _read_each(workflows.values(), "workflows", lambda plan: _get(plan, "nodes", list))
    plan_hash = _get(body, "plan_hash", str, None)
    if plan_hash and "plan" in body:
        workflows[plan_hash] = _get(body, "plan", dict)
    plans: dict[str, Plan] = {}

    def plan_at(address: str) -> Plan:
        if address not in workflows:
            raise _Malformed(f"its plan {address} is not among the workflows")
        if address not in plans:
            try:
                plans[address] = Plan.from_stored(workflows[address])
            except PlanError as error:
                raise _Malformed(f"its plan {address}: {error}") from None
        return plans[address]

    runs = _read_each(_get(body, "runs", list), "runs", lambda run: _read_run(run, plan_at, tools))
    newest = runs[-1].plan_hash if runs else None
    return Recording(Catalog(tools, workflows), tuple(runs), plan_hash or newest)


def _read_run(body: Any, plan_at: Any, tools: Json) -> Run:
    run_id = _get(body, "run_id", str)
    try:
        manifest = _get(body, "manifest", dict)
        plan_hash = _get(manifest, "plan_hash", str)
        env = _read_env(manifest, plan_at(plan_hash), tools)
        journal = _Journal()
        _read_each(_get(body, "journal", list), "journal", journal.add)
        checkpoints = _read_each(_get(body, "checkpoints", list), "checkpoints", _read_checkpoint)
    except (_Malformed, InputError) as error:
        raise _Malformed(f"run '{run_id}': {error}") from None
    return Run(
        run_id,
        plan_hash,
        env,
        manifest.get("input"),
        journal.effects,
        tuple(checkpoints),
        tuple(journal.inbox),
        frozenset(journal.paused_after),
        env.plan.unsupported or _unsupported(manifest, env),
    )


def _unsupported(manifest: Json, env: Env) -> str | None:
    if all(executor.kind != "abstract" for executor in env.executors):
        return None
    if manifest.get("decider"):
        return "a decision backend is not supported"
    if (manifest.get("budgets") or {}).get("max_tool_calls") is not None:
        return "the budget max_tool_calls is not supported"
    return None


def _read_env(manifest: Json, plan: Plan, tools: Json) -> Env:
    if (epoch := _get(_get(manifest, "engine", dict, {}), "scheduler_epoch", int, 1)) != 1:
        raise UnsupportedError(f"the run has scheduler epoch {epoch}, and only 1 is supported")
    pinned = dict(_read_each(_get(manifest, "pinned", list), "pinned", _read_pin))
    if missing := [node for node in plan.nodes if node not in pinned]:
        raise _Malformed(f"the manifest pins no executor for '{missing[0]}'")
    if (reducers := _get(manifest, "reducers", dict, {})) != plan.reducers:
        check_reducers(reducers)
        plan = replace(plan, reducers=reducers)
    limits = _get(manifest, "budgets", dict, {})
    budgets = Budgets(*(_get(limits, entry.name, int, None) for entry in fields(Budgets)))
    executors = tuple(pinned[node] for node in plan.nodes)
    given = {ours: _get(manifest, theirs, int, None) for theirs, ours in MANIFEST_LIMITS.items()}
    model_limits = ModelLimits(**{name: n for name, n in given.items() if n is not None})
    ttl = _get(manifest, "ask_ttl_sec", int, None)
    return Env(plan, executors, budgets, ttl, model_limits, tools)


def _read_pin(pin: Any) -> tuple[str, Executor]:
    node, kind = _get(pin, "node", str), _get(pin, "executor", str)
    return node, Executor(kind, _get(pin, "tool_name", str, node), _get(pin, "tool_hash", str, ""))


def _read_checkpoint(entry: Any) -> Checkpoint:
    record = _get(entry, "fields", dict)
    context = _get(record, "context", dict)
    decisions = _get(context, "decisions", dict)
    return Checkpoint(
        _get(record, "superstep", int),
        _get(decisions, "clock_open_ms", int),
        _get(decisions, "clock_close_ms", int),
        decisions.get("resumed_at") is not None,
        _get(context, "scheduler", dict),
    )


class _Journal:
    def __init__(self) -> None:
        self.effects: dict[Key, Outcome | None] = {}
        self.inbox: list[Any] = []
        self.paused_after: set[int] = set()

    def add(self, entry: Any) -> None:
        record = _get(entry, "fields", dict)
        if "node" in record:
            key = Key(
                _get(record, "task_path", str, ""),
                _get(record, "node", str),
                _get(record, "attempt", int),
                _get(record, "effect_seq", int, 0),
                _get(record, "effect_kind", str, "tool"),
            )
            self.effects[key] = read_outcome(record) or self.effects.get(key)
        elif record.get("relation") == "mg:run_input":
            self.inbox.append(record.get("object"))
        elif record.get("relation") == "mg:run_paused":
            self.paused_after.add(_get(record, "superstep", int))


def read_outcome(record: Json) -> Outcome | None:
    if (status := _get(record, "status", str)) == "pending":
        return None
    size = _get(record, "usage_journal_bytes", int, 0)
    if status == "failed":
        cause = _get(record, "failure_cause", str, "unknown")
        return Failed(cause, _get(record, "failure_detail", str, ""), size)
    if status != "completed":
        raise _Malformed(f"status must be pending, completed or failed, not {status!r}")
    try:
        result = json.loads(_get(record, "tool_content", str))
    except (ValueError, RecursionError) as error:
        raise _Malformed(f"tool_content is not JSON: {error}") from None
    return Completed(result, size, *[_get(record, f"usage_{name}", int, 0) for name in SPENDING])


def outcome_fields(outcome: Outcome) -> Json:
    """The inverse of `read_outcome`."""
    record: Json = {"usage_journal_bytes": outcome.journal_bytes}
    if isinstance(outcome, Failed):
        failure = {"failure_cause": outcome.cause, "failure_detail": outcome.detail}
        return record | failure | {"status": "failed"}
    usage = {f"usage_{name}": getattr(outcome, name) for name in SPENDING}
    return record | usage | {"status": "completed", "tool_content": json.dumps(outcome.result)}
