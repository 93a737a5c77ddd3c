"""Plans: reading one from JSON, and refusing one that cannot run. Error codes are areev's."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cmfjax._io.files import Json, sha256_json
from cmfjax.errors import InputError
from cmfjax.replay.plans.conditions import Condition, parse_condition
from cmfjax.replay.plans.reducers import REDUCERS
from cmfjax.replay.values.comparison import is_count, preview

MAX_NODES, MAX_EDGES = 4096, 16384
_MAX_NAME_BYTES = 256
_FIELDS = (
    "nodes",
    "edges",
    "bindings",
    "retries",
    "reducers",
    "llm",
    "reads",
    "name",
    "description",
)
_MODEL_SETTINGS: dict[str, Any] = {
    "instruction": str,
    "tools": list,
    "max_tokens": int,
    "system": str,
    "temperature": int | float | str,
    "parallel_tool_calls": bool,
}


class PlanError(InputError):
    """A plan cannot run. `code` is the code that areev gives for the same fault."""

    def __init__(self, why: str, code: str = "RUN-E019") -> None:
        super().__init__(f"{code}: {why}")
        self.why, self.code = why, code


@dataclass(frozen=True)
class Edge:
    src: int
    dst: int
    cond: Condition | None
    max_cycles: int | None


@dataclass(frozen=True)
class Plan:
    """A valid plan. Nodes and edges are numbered by position, and node 0 is the entry.

    Its JSON has these fields:

    - `nodes`: names. A run completes if a node without out-edges succeeds, and otherwise stalls.
    - `edges`: `{src, dst, cond, max_cycles}`. A node runs once all its in-edges are decided and one
      fired. Every cycle needs a `max_cycles`. A `cond` is `a.b`, `!a.b`, `a.b exists`, `a.b == 1`
      or `a.b != "x"`, with strict types.
    - `retries`: extra attempts, by node.
    - `reducers`: `lww`, `append`, `sum`, `max` or `min`, by context key.
    - `bindings`: the address of a tool or plan, by node. By default, the newest tool of that name.
    - `llm`: a model's `instruction`, `tools`, `max_tokens`, `system`, `temperature` and
      `parallel_tool_calls`, by node.

    Ready nodes run together as a superstep. An object result merges into the context key by key,
    and any other under the node's name. `"$send": [{"node": "b", "input": 1}]` in a result fans
    out.

    The limits are 4,096 nodes, 16,384 edges, names of 256 bytes, 4,096 tasks a result and 10,000 a
    parent, and subgraphs 16 deep.
    """

    nodes: tuple[str, ...]
    edges: tuple[Edge, ...]
    bindings: Mapping[str, str]
    retries: tuple[int, ...]
    reducers: Mapping[str, str]
    llm: Mapping[str, Json] = field(default_factory=dict)
    """Settings of model-driven nodes, by name."""
    reads: Any = None
    """Memory reads, with which a stored plan opens but cannot run."""

    @classmethod
    def from_json(cls, body: Any) -> "Plan":
        """For a plan that a person wrote, so no field is passed over."""
        plan = cls.from_stored(body)
        for name in ("edges", "bindings", "retries"):
            if body.get(name, ()) is None:
                raise PlanError(f"{name} is null; leave it out")
        _refuse_unknown("the plan", body, _FIELDS)
        for number, edge in enumerate(body.get("edges") or ()):
            _refuse_unknown(f"edges[{number}]", edge, ("src", "dst", "cond", "max_cycles"))
        return plan

    @classmethod
    def from_stored(cls, body: Any) -> "Plan":
        if not isinstance(body, dict):
            raise PlanError(f"a plan is a JSON object, not {preview(body)}")
        index = _read_nodes(body.get("nodes"))
        listed = _section(body, "edges", list)
        if len(listed) > MAX_EDGES:
            raise PlanError(f"edges: {len(listed)} of them, and the limit is {MAX_EDGES}")
        edges = tuple(_read_edge(f"edges[{i}]", edge, index) for i, edge in enumerate(listed))
        bindings, retries = (_by_node(body, name, index) for name in ("bindings", "retries"))
        for node, count in retries.items():
            _check_count(f"retries of '{node}'", count)
        for node, address in bindings.items():
            if not isinstance(address, str):
                raise PlanError(f"bindings of '{node}': {preview(address)} is not an address")
        reducers = dict(_section(body, "reducers", dict))
        counts, llm = tuple(retries.get(n, 0) for n in index), _by_node(body, "llm", index)
        for node, settings in llm.items():
            _check_model_settings(f"llm of '{node}'", settings)
        plan = cls(tuple(index), edges, bindings, counts, reducers, llm, body.get("reads") or None)
        _check_graph(plan)
        check_reducers(reducers)
        return plan

    def to_json(self) -> Json:
        edges = [
            {"src": self.nodes[edge.src], "dst": self.nodes[edge.dst]}
            | ({"cond": edge.cond.text} if edge.cond else {})
            | ({} if edge.max_cycles is None else {"max_cycles": edge.max_cycles})
            for edge in self.edges
        ]
        return {
            "nodes": list(self.nodes),
            "edges": edges,
            "bindings": dict(self.bindings),
            "retries": {node: n for node, n in zip(self.nodes, self.retries, strict=True) if n},
            "reducers": dict(self.reducers),
        } | {name: own for name, own in (("llm", dict(self.llm)), ("reads", self.reads)) if own}

    @cached_property
    def unsupported(self) -> str | None:
        """Why the scheduler cannot follow a valid plan."""
        if self.reads:
            return f"memory-read nodes are not supported: {preview(self.reads)}"
        for node, settings in self.llm.items():
            for name in sorted(settings.keys() - _MODEL_SETTINGS):
                return f"the model setting '{name}' of '{node}' is not supported"
        return None

    @cached_property
    def address(self) -> str:
        return sha256_json(self.to_json())

    @cached_property
    def index(self) -> Mapping[str, int]:
        return {name: node for node, name in enumerate(self.nodes)}

    @cached_property
    def out_edges(self) -> Sequence[Sequence[int]]:
        return self._edges_by([edge.src for edge in self.edges])

    @cached_property
    def in_edges(self) -> Sequence[Sequence[int]]:
        return self._edges_by([edge.dst for edge in self.edges])

    @cached_property
    def back_edges(self) -> frozenset[int]:
        return _search(self)[1]

    def _edges_by(self, ends: list[int]) -> list[list[int]]:
        grouped: list[list[int]] = [[] for _ in self.nodes]
        for edge, node in enumerate(ends):
            grouped[node].append(edge)
        return grouped


def check_reducers(reducers: Json) -> None:
    for key, name in reducers.items():
        if name not in REDUCERS:
            raise PlanError(f"reducers of '{key}': {name!r} is not one of {', '.join(REDUCERS)}")


def _check_model_settings(place: str, settings: Any) -> None:
    if not isinstance(settings, dict):
        raise PlanError(f"{place} must be an object")
    for name, value in settings.items():
        if not isinstance(value, _MODEL_SETTINGS.get(name, object)):
            raise PlanError(f"{place}: {name} cannot be {preview(value)}")
    _check_count(f"{place}: max_tokens", settings.get("max_tokens", 0))


def _refuse_unknown(place: str, body: Json, known: Sequence[str]) -> None:
    for name in sorted(body.keys() - known):
        raise PlanError(f"{place} has the unknown field {name!r}; it may have {', '.join(known)}")


def _section(body: Json, name: str, kind: type) -> Any:
    value = kind() if body.get(name) is None else body[name]
    if not isinstance(value, kind):
        raise PlanError(f"{name} must be {'an array' if kind is list else 'an object'}")
    return value


def _check_count(place: str, value: Any) -> None:
    if not is_count(value, 32):
        raise PlanError(f"{place}: {preview(value)} is not a whole number from 0 to 2^32 - 1")


def _read_nodes(names: Any) -> dict[str, int]:
    if not isinstance(names, list) or not names:
        raise PlanError("nodes must be an array of at least one name")
    if len(names) > MAX_NODES:
        raise PlanError(f"nodes: {len(names)} of them, and the limit is {MAX_NODES}")
    index: dict[str, int] = {}
    for position, name in enumerate(names):
        if (
            not isinstance(name, str)
            or not name.strip()
            or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
            or len(name.encode()) > _MAX_NAME_BYTES
        ):
            raise PlanError(
                f"nodes[{position}]: {name!r} must be text of at most {_MAX_NAME_BYTES} bytes, "
                "not blank and without control characters"
            )
        if index.setdefault(name, position) != position:
            raise PlanError(f"nodes[{position}]: '{name}' is listed twice")
    return index


def _read_edge(place: str, edge: Any, index: dict[str, int]) -> Edge:
    if not isinstance(edge, dict) or not all(isinstance(edge.get(k), str) for k in ("src", "dst")):
        raise PlanError(f"{place} must be an object with the names src and dst")
    place += f" ({edge['src']} -> {edge['dst']})"
    for end in (edge["src"], edge["dst"]):
        if end not in index:
            raise PlanError(f"{place}: '{end}' is not a node")
    text, bound = edge.get("cond"), edge.get("max_cycles")
    if bound is not None:
        _check_count(f"{place}: max_cycles", bound)
    if not isinstance(text, str | None):
        raise PlanError(f"{place}: cond must be text")
    try:
        cond = None if text is None else parse_condition(text)
    except ValueError as error:
        raise PlanError(f"{place}: in the condition, {error}", "RUN-E005") from None
    return Edge(index[edge["src"]], index[edge["dst"]], cond, bound)


def _by_node(body: Json, name: str, index: dict[str, int]) -> Json:
    table = dict(_section(body, name, dict))
    for node in table:
        if node not in index:
            raise PlanError(f"{name}: '{node}' is not a node")
    return table


def _search(plan: Plan) -> tuple[list[int], frozenset[int]]:
    """Depth first from the entry: nodes in the order they finish, and the back-edges."""
    finished, back = [], set()
    on_path, stack = {0: True}, [(0, iter(plan.out_edges[0]))]
    while stack:
        node, remaining = stack[-1]
        if (edge := next(remaining, None)) is None:
            on_path[node] = False
            finished.append(stack.pop()[0])
        elif (dst := plan.edges[edge].dst) not in on_path:
            on_path[dst] = True
            stack.append((dst, iter(plan.out_edges[dst])))
        elif on_path[dst]:
            back.add(edge)
    return finished, frozenset(back)


def _check_graph(plan: Plan) -> None:
    def names(nodes: Any) -> str:
        return "[" + ", ".join(plan.nodes[node] for node in sorted(nodes)) + "]"

    finished = _search(plan)[0]
    unassigned = set(finished)
    if stranded := set(range(len(plan.nodes))) - unassigned:
        raise PlanError(f"no path leads from the entry to {names(stranded)}", "RUN-E003")
    for root in reversed(finished):  # Kosaraju's second pass finds each strong component
        component, frontier = set(), {root} & unassigned
        while frontier:
            component |= frontier
            unassigned -= frontier
            frontier = {plan.edges[e].src for n in frontier for e in plan.in_edges[n]} & unassigned
        leaving = [plan.edges[e] for node in component for e in plan.out_edges[node]]
        inside = [edge for edge in leaving if edge.dst in component]
        if inside and all(edge.max_cycles is None for edge in inside):
            raise PlanError(
                f"the cycle through {names(component)} has no bound; give one of its edges "
                "max_cycles",
                "RUN-E002",
            )
