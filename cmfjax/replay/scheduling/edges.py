"""Edges, joins and cycles: which nodes become ready when a superstep closes."""

from typing import Any

from cmfjax.replay.scheduling.draft import Draft
from cmfjax.replay.values.frozen import FrozenDict

_SETTLED = ("DoneOk", "DoneFailed", "Dead")


def follow_edges(run: Draft) -> list[list[Any]]:
    """Returns `[edge, its destination's generation, outcome]` for each edge decided."""
    decided = []
    for node in sorted(run.results):
        for number in run.plan.out_edges[node]:
            edge = run.plan.edges[number]
            if edge.max_cycles is not None and run.edge_fired[number] >= edge.max_cycles:
                outcome = "CycleExhausted"
            elif edge.cond and not edge.cond.holds(run.context):
                outcome = "CondFalse"
            else:
                outcome = "Fired"
                run.edge_fired[number] += 1
            if run.node_state[edge.dst] not in _SETTLED:
                _deliver(run, number, "Fired" if outcome == "Fired" else "Dead")
            elif outcome == "Fired":
                _reenter(run, edge.dst)
                _deliver(run, number, "Fired")
            decided.append([number, run.node_gen[edge.dst], outcome])
    return decided + _spread_dead_paths(run)


def _reenter(run: Draft, node: int) -> None:
    run.node_gen[node] += 1
    run.node_state[node] = "Waiting"
    run.attempt_base[node] = run.attempt[node]
    run.in_res[node] = FrozenDict(
        (str(number), "Dead")
        for number in run.plan.in_edges[node]
        if run.node_state[run.plan.edges[number].src] in _SETTLED
    )


def _deliver(run: Draft, number: int, mark: str) -> None:
    node = run.plan.edges[number].dst
    marks = run.in_res[node] = FrozenDict(run.in_res[node] | {str(number): mark})
    if run.node_state[node] != "Waiting":
        return
    optional = () if run.node_gen[node] else run.plan.back_edges
    if all(str(edge) in marks or edge in optional for edge in run.plan.in_edges[node]):
        run.node_state[node] = "Ready" if "Fired" in marks.values() else "Dead"


def _spread_dead_paths(run: Draft) -> list[list[Any]]:
    decided: list[list[Any]] = []
    spreading = "Dead" in run.node_state
    while spreading:
        spreading = False
        for node, state in enumerate(run.node_state):
            for number in run.plan.out_edges[node] if state == "Dead" else ():
                dst = run.plan.edges[number].dst
                if run.node_state[dst] == "Waiting" and str(number) not in run.in_res[dst]:
                    _deliver(run, number, "Dead")
                    decided.append([number, run.node_gen[dst], "DeadPath"])
                    spreading = True
    return decided
