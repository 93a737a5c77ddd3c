"""A private, changeable copy of a state, which lives for one call of `step`."""

from typing import Any

from cmfjax._io.files import Json
from cmfjax.replay.messages import Command, Failed, Key
from cmfjax.replay.state import Env, PendingAsk, Record, State, Task
from cmfjax.replay.values.frozen import FrozenDict

_LISTS = ("node_state", "node_gen", "attempt", "attempt_base", "in_res", "edge_fired")
_DICTS = (
    "spent",
    "results",
    "send_results",
    "send_tasks",
    "spawn_counter",
    "pending_asks",
    "abstract_flows",
)


class Draft:
    """Its lists and dicts can change at their top level. Store only frozen values in them."""

    run_id: str
    node_state: list[str]
    node_gen: list[int]
    attempt: list[int]
    attempt_base: list[int]
    in_res: list[dict[str, str]]
    edge_fired: list[int]
    spent: dict[str, int]
    context: Json
    superstep: int
    clock_ms: int
    elapsed_ms: int
    wall_open: int | None
    paused_at: int | None
    record: Record | None
    outstanding: set[Key]
    results: dict[int, Any]
    send_results: dict[str, Any]
    send_tasks: dict[str, Task]
    spawn_counter: dict[str, int]
    pending_asks: dict[str, PendingAsk]
    announced_asks: frozenset[str]
    inbox: tuple[Any, ...]
    inputs_seen: int
    cancel: tuple[str, str] | None
    failed: tuple[int, str] | None
    outcome: str | Json | None
    abstract_flows: dict[str, Json]
    exhausted: str | None
    folds: int

    def __init__(self, env: Env, state: State) -> None:
        self.__dict__ = _copy(vars(state), list, dict, set)
        self.env, self.plan = env, env.plan
        self.commands: list[Command] = []

    def freeze(self) -> State:
        values = _copy(vars(self), tuple, FrozenDict, frozenset)
        del values["env"], values["plan"], values["commands"]
        # As copy.copy does it: a frozen dataclass's __init__ would cost more than the superstep.
        state = object.__new__(State)
        object.__setattr__(state, "__dict__", values)
        return state

    def fail(self, node: int, failure: Failed | str, task_path: str = "") -> None:
        self.node_state[node] = "DoneFailed"
        if self.failed is None or node < self.failed[0]:
            self.failed = (node, f"{failure} (task {task_path})" if task_path else str(failure))


def _copy(source: Json, sequence: type, mapping: type, collection: type) -> Json:
    values = source.copy()
    for name in _LISTS:
        values[name] = sequence(values[name])
    for name in _DICTS:
        values[name] = mapping(values[name])
    values["outstanding"] = collection(values["outstanding"])
    return values
