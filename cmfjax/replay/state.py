"""The scheduler's state, and its JSON form, which is areev's."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cmfjax._io.files import Json
from cmfjax.errors import InputError
from cmfjax.replay.plans.catalog import Executor
from cmfjax.replay.plans.plan import Plan
from cmfjax.replay.values.comparison import is_count, same_types
from cmfjax.replay.values.frozen import frozen

DEFAULT_SUPERSTEPS = 1024
SPENDING = ("input_tokens", "output_tokens", "usd_micros")
_SPENT = ("supersteps", *SPENDING, "wall_ms", "storage_bytes", "journal_grains")
_COUNTS_AND_TEXTS = {
    *("superstep", "clock_ms", "elapsed_ms", "spent", "node_gen", "attempt", "attempt_base"),
    *("edge_fired", "run_id", "node_state", "in_res", "announced_asks"),
}
_LABELS = {"BudgetExhausted": "budget_exhausted"}


class Key(NamedTuple):
    """Names one effect of a run. Neither the tool nor its input is part of it."""

    task_path: str
    node: str
    attempt: int
    effect_seq: int = 0
    kind: str = "tool"

    def __str__(self) -> str:
        task = f"{self.task_path}:" if self.task_path else ""
        return f"{task}{self.node}@{self.attempt}#{self.effect_seq}/{self.kind}"

    def call_id(self, run_id: str) -> str:
        texts = [text.encode() for text in ("areev-run:v1", run_id, self.task_path, self.node)]
        counts = [count.to_bytes(4, "big") for count in (self.attempt, self.effect_seq)]
        return hashlib.sha256(b"\x1f".join([*texts, *counts, self.kind.encode()])).hexdigest()

    def to_json(self, run_id: str) -> Json:
        return self._asdict() | {"run_id": run_id, "kind": self.kind.capitalize()}


@dataclass(frozen=True)
class Budgets:
    """Checked before each superstep. None is no limit, except that supersteps then get 1,024."""

    max_supersteps: int | None = None
    max_wall_ms: int | None = None
    max_tokens: int | None = None
    max_usd_micros: int | None = None
    max_storage_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not is_count(limit):
                raise InputError(f"{name} must be a whole number from 0 up, not {limit!r}")

    @property
    def supersteps(self) -> int:
        return DEFAULT_SUPERSTEPS if self.max_supersteps is None else self.max_supersteps

    def exhausted(self, spent: Mapping[str, int]) -> str | None:
        for axis, limit, used in (
            ("Supersteps", self.supersteps, spent["supersteps"]),
            ("WallMs", self.max_wall_ms, spent["wall_ms"]),
            ("Tokens", self.max_tokens, spent["input_tokens"] + spent["output_tokens"]),
            ("Usd", self.max_usd_micros, spent["usd_micros"]),
            ("Storage", self.max_storage_bytes, spent["storage_bytes"]),
        ):
            if limit is not None and used >= limit:
                return axis
        return None


@dataclass(frozen=True)
class ModelLimits:
    """For every node that a model drives."""

    max_tokens: int = 1024
    """Of one reply. A turn starts only while this many are left in the token budget."""
    max_effects: int = 16
    """Turns and tool calls, in one node or task."""
    tool_result_chars: int | None = None
    """The model sees only the two ends of a longer result."""
    context_tokens: int | None = None
    """A transcript that would outgrow this is summarised, in a turn of its own."""

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if not (is_count(limit) or limit is getattr(ModelLimits, name)):
                raise InputError(f"{name} must be a whole number from 0 up, not {limit!r}")


MANIFEST_LIMITS = {
    "llm_max_tokens": "max_tokens",
    "max_effects_per_attempt": "max_effects",
    "llm_tool_result_chars": "tool_result_chars",
    "llm_context_tokens": "context_tokens",
}
"""A manifest's name for each field of `ModelLimits`."""


@dataclass(frozen=True)
class Env:
    """What stays fixed during a run."""

    plan: Plan
    executors: tuple[Executor, ...]
    budgets: Budgets = field(default_factory=Budgets)
    ask_ttl_sec: int | None = None
    model_limits: ModelLimits = field(default_factory=ModelLimits)
    tools: Mapping[str, Json] = field(default_factory=dict)
    """Definitions by address, for the schemas of strict tools."""

    def offered(self, node: str) -> dict[str, Executor]:
        """The tools that a node's model may call, by name: those of the plan's host nodes."""
        allowed, tools = self.plan.llm.get(node, {}).get("tools"), dict[str, Executor]()
        for executor in self.executors:
            if executor.kind == "host" and (allowed is None or executor.tool_name in allowed):
                tools.setdefault(executor.tool_name, executor)
        return tools


class Task(NamedTuple):
    node_idx: int
    input: Any
    attempt: int = 0
    state: str = "Queued"


class PendingAsk(NamedTuple):
    key: Key
    node_idx: int
    ask: Json


class Record(NamedTuple):
    """The decisions of the open superstep."""

    superstep: int
    clock_open_ms: int
    resumed_at: int | None = None
    dispatched: tuple[tuple[int, int], ...] = ()
    task_dispatched: tuple[tuple[str, int], ...] = ()

    def to_json(self, clock_close_ms: int) -> Json:
        record: Json = {
            "superstep": self.superstep,
            "clock_open_ms": self.clock_open_ms,
            "clock_close_ms": clock_close_ms,
            "dispatched": [*map(list, self.dispatched)],
            "edges": [],
        }
        if self.task_dispatched:
            record["task_dispatched"] = [*map(list, self.task_dispatched)]
        if self.resumed_at is not None:
            record["resumed_at"] = self.resumed_at
        return record


@dataclass(frozen=True)
class State:
    """Immutable all the way down. `copy.deepcopy` of a value gives plain dicts and lists."""

    run_id: str
    node_state: tuple[str, ...]
    node_gen: tuple[int, ...]
    attempt: tuple[int, ...]
    attempt_base: tuple[int, ...]
    in_res: tuple[Mapping[str, str], ...]
    """By node: `Fired` or `Dead` for each in-edge that is decided, keyed by its number as text."""
    edge_fired: tuple[int, ...]
    spent: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(_SPENT, 0))
    context: Json = field(default_factory=dict)
    superstep: int = 0
    clock_ms: int = 0
    elapsed_ms: int = 0
    wall_open: int | None = None
    paused_at: int | None = None
    record: Record | None = None
    """None between supersteps."""
    outstanding: frozenset[Key] = frozenset()
    results: Mapping[int, Any] = field(default_factory=dict)
    send_results: Mapping[str, Any] = field(default_factory=dict)
    send_tasks: Mapping[str, Task] = field(default_factory=dict)
    spawn_counter: Mapping[str, int] = field(default_factory=dict)
    pending_asks: Mapping[str, PendingAsk] = field(default_factory=dict)
    announced_asks: frozenset[str] = frozenset()
    inbox: tuple[Any, ...] = ()
    inputs_seen: int = 0
    cancel: tuple[str, str] | None = None
    failed: tuple[int, str] | None = None
    outcome: str | Json | None = None
    """None until the run finishes; then `"Completed"`, or such as `{"Stalled": {"node": "a"}}`."""
    abstract_flows: Mapping[str, Json] = field(default_factory=dict)
    """The unfinished conversations of model-driven nodes."""
    exhausted: str | None = None
    """The budget that had no room for a model's next turn."""
    folds: int = 0

    def __post_init__(self) -> None:
        vars(self).update({name: frozen(value) for name, value in vars(self).items()})

    @classmethod
    def initial(cls, run_id: str, plan: Plan) -> "State":
        count = len(plan.nodes)
        zeros, unfired = (0,) * count, (0,) * len(plan.edges)
        return cls(run_id, ("Waiting",) * count, zeros, zeros, zeros, ({},) * count, unfired)

    @property
    def status(self) -> str:
        """`open`, `completed`, `stalled`, `failed`, `canceled` or `budget_exhausted`."""
        return outcome_label(self.outcome)

    @property
    def asks(self) -> list[Json]:
        """The questions that a parked run waits on."""
        return [self.pending_asks[call_id].ask for call_id in sorted(self.pending_asks)]

    def to_json(self) -> Json:
        # The order is that in which verify reports differences: causes before their effects.
        value = {
            "run_id": self.run_id,
            "superstep": self.superstep,
            "context": self.context,
            "failed": self.failed and list(self.failed),
            "cancel": self.cancel and list(self.cancel),
            "node_state": list(self.node_state),
            "node_gen": list(self.node_gen),
            "attempt": list(self.attempt),
            "attempt_base": list(self.attempt_base),
            "in_res": list(self.in_res),
            "edge_fired": list(self.edge_fired),
            "phase": self._phase(),
            "pending_asks": {
                call_id: pending._asdict() | {"key": pending.key.to_json(self.run_id)}
                for call_id, pending in self.pending_asks.items()
            },
            "announced_asks": sorted(self.announced_asks),
            "clock_ms": self.clock_ms,
            "elapsed_ms": self.elapsed_ms,
            "wall_open": self.wall_open,
            "paused_at": self.paused_at,
            "spent": self.spent,
            "abstract_flows": self.abstract_flows,
            "exhausted": self.exhausted,
        }
        if self.folds:
            value["folds"] = self.folds
        if self.send_tasks:
            value["send_tasks"] = {path: task._asdict() for path, task in self.send_tasks.items()}
        if self.spawn_counter:
            value["spawn_counter"] = self.spawn_counter
        if self.inbox:
            value["inbox"] = list(self.inbox)
        if self.inputs_seen:
            value["inputs_seen"] = self.inputs_seen
        return value

    def _phase(self) -> Any:
        if self.record is None:
            return "Idle" if self.outcome is None else {"Finished": self.outcome}
        phase = {
            "outstanding": [key.to_json(self.run_id) for key in sorted(self.outstanding)],
            "results": {str(node): result for node, result in self.results.items()},
            "record": self.record.to_json(0),
        }
        return {"Open": phase | ({"send_results": self.send_results} if self.send_results else {})}


def same_state(stored: Json, replayed: Json) -> bool:
    """Strict equality with the result of `State.to_json`, without walking every counter."""
    if stored != replayed:
        return False
    counts = [stored["superstep"], stored["clock_ms"], stored["elapsed_ms"]]
    for name in ("node_gen", "attempt", "attempt_base", "edge_fired"):
        counts += stored[name]
    counts += stored["spent"].values()
    return {*map(type, counts)} == {int} and all(
        same_types(stored[name], replayed[name])
        for name in stored.keys() - _COUNTS_AND_TEXTS
        if stored[name] is not None
    )


def outcome_label(outcome: Any) -> str:
    name = next(iter(outcome), None) if isinstance(outcome, dict) else outcome
    return _LABELS.get(name, name.lower()) if isinstance(name, str) else "open"
