"""Which plans and runs fit the array scheduler, and their encoding for it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cmfjax._io.files import Json
from cmfjax._numeric.integers import ceil_div
from cmfjax.replay.drivers.rehearsal import Candidate
from cmfjax.replay.journals.runs import Run
from cmfjax.replay.messages import Completed
from cmfjax.replay.plans.catalog import Executor
from cmfjax.replay.plans.conditions import Condition
from cmfjax.replay.plans.reducers import writes
from cmfjax.replay.scheduling.fanout import SEND
from cmfjax.replay.scheduling.scheduler import PARKED_ASKS, initial_context
from cmfjax.replay.sweep.kernel import FAILS, NEVER, SUCCEEDS, WIDTH, PlanArrays, RunArrays

MAX_ATTEMPTS = 128


def plan_obstacle(candidate: Candidate) -> str | None:
    """Why this plan needs the pure scheduler, if it does."""
    plan = candidate.plan
    if max(len(plan.nodes), len(plan.edges)) > WIDTH:
        return f"more than {WIDTH} nodes or edges"
    if any(executor.kind == "client" for executor in candidate.executors):
        return "an ask"
    if any(executor.kind == "abstract" for executor in candidate.executors):
        return "a model-driven node"
    if any(e.cond and plan.reducers.get(e.cond.path[0], "lww") != "lww" for e in plan.edges):
        return "a condition on a reduced key"
    return None


def run_obstacle(run: Run) -> str | None:
    """Why this run needs the pure scheduler, if it does."""
    budgets = run.env.budgets
    if not run.checkpoints:
        return "no checkpoints"
    if run.unsupported or run.model_driven:
        return "a model-driven node"
    if budgets.max_storage_bytes is not None:
        return "a storage budget"
    if budgets.max_wall_ms is not None and run.resumed_after:
        return "a pause under a wall budget"
    if sum(run.spent.values()) >= NEVER:
        return "spend beyond 32 bits"
    for key, outcome in run.effects.items():
        result = outcome.result if isinstance(outcome, Completed) else None
        if key.attempt > MAX_ATTEMPTS:
            return f"more than {MAX_ATTEMPTS} attempts at a node"
        if key.node == SEND or (isinstance(result, dict) and SEND in result):
            return "fan-out"
        if isinstance(result, dict) and PARKED_ASKS in result:
            return "a subgraph's ask"
    return None


class Encoder:
    """Numbers the nodes and conditions of all the plans, so that one table serves them all."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        # A rebound node gets a column of its own, which stays empty: it is out of support.
        self._columns: dict[tuple[str, Executor], int] = {}
        self._conditions: dict[Condition | None, int] = {None: 0}
        for candidate in candidates:
            for pair in zip(candidate.plan.nodes, candidate.executors, strict=True):
                self._columns.setdefault(pair, len(self._columns))
            for edge in candidate.plan.edges:
                self._conditions.setdefault(edge.cond, len(self._conditions))
        self._readers: dict[str, list[tuple[int, Condition]]] = {}
        for condition, bit in self._conditions.items():
            if condition:
                self._readers.setdefault(condition.path[0], []).append((1 << bit, condition))
        self._word_count = ceil_div(len(self._conditions), WIDTH)

    def plans(self) -> PlanArrays:
        nodes = max(len(candidate.plan.nodes) for candidate in self._candidates)
        edges = max(1, *(len(candidate.plan.edges) for candidate in self._candidates))
        encoded = [self._plan(candidate, nodes, edges) for candidate in self._candidates]
        stacked: Json = {name: np.stack([one[name] for one in encoded]) for name in encoded[0]}
        return PlanArrays(**stacked)

    def _plan(self, candidate: Candidate, node_count: int, edge_count: int) -> Json:
        plan = candidate.plan
        order = [number for leaving in plan.out_edges for number in leaving]
        edges = [plan.edges[number] for number in order]
        bit = {number: 1 << position for position, number in enumerate(order)}

        def members(numbers: Iterable[int]) -> int:
            return sum(bit[number] for number in numbers)

        def padded(values: list[int], length: int, dtype: type) -> np.ndarray:
            return np.array(values + [0] * (length - len(values)), dtype)

        columns = [self._columns[p] for p in zip(plan.nodes, candidate.executors, strict=True)]
        bounds = [_limit(edge.max_cycles) for edge in edges]
        sets = {
            "src": [1 << edge.src for edge in edges],
            "dst": [1 << edge.dst for edge in edges],
            "dst_in": [members(plan.in_edges[edge.dst]) for edge in edges],
            "dst_out": [members(plan.out_edges[edge.dst]) for edge in edges],
        }
        return {name: padded(values, edge_count, np.uint32) for name, values in sets.items()} | {
            "column": padded(columns, node_count, np.int32),
            "retries": padded([*map(_limit, plan.retries)], node_count, np.int32),
            "terminals": np.uint32(sum(1 << n for n, out in enumerate(plan.out_edges) if not out)),
            "bound": padded(bounds, edge_count, np.int32),
            "condition": padded([self._conditions[e.cond] for e in edges], edge_count, np.int32),
            "back": np.uint32(members(plan.back_edges)),
        }

    def runs(self, runs: Sequence[Run]) -> RunArrays:
        depth = 1 + max((key.attempt for run in runs for key in run.effects), default=0)
        words = self._word_count
        shape = (len(runs), len(self._columns), depth)
        places, entries = [], []
        for index, run in enumerate(runs):
            for place, entry in self._entries(run):
                places.append((index, *place))
                entries.append(entry)
        table = np.zeros((*shape, 4 + 2 * words), np.uint32)
        if places:
            table[tuple(np.array(places).T)] = entries
        limits = np.array([_limits(run) for run in runs], np.int32)
        arrays: list[Any] = [
            table[..., 0].astype(np.int32),
            table[..., 1:4].astype(np.int32),
            table[..., 4 : 4 + words],
            table[..., 4 + words :],
            np.array([self._words(self._initial_truth(run)) for run in runs], np.uint32),
            *limits.T,
        ]
        return RunArrays(*arrays)

    def _entries(self, run: Run) -> Iterable[tuple[tuple[int, int], list[int]]]:
        columns = {node: self._columns.get((node, pin)) for node, pin in run.executors.items()}
        blank = [0] * (4 + 2 * self._word_count)
        table: dict[tuple[int, int], list[int]] = {}
        # Backwards, so that a retryable failure can take on what follows it.
        for key in sorted(run.effects, reverse=True):
            column, outcome = columns.get(key.node), run.effects[key]
            if column is None or not outcome or key.task_path or key.effect_seq or not key.attempt:
                continue
            if isinstance(outcome, Completed):
                touched, values = self._truth(writes(key.node, outcome.result))
                spend = (outcome.input_tokens, outcome.output_tokens, outcome.usd_micros)
                entry = [SUCCEEDS, *spend, *self._words(touched), *self._words(values)]
            elif outcome.retryable:
                ending, *rest = table.get((column, key.attempt), blank)
                entry = [ending + 4, *rest]
            else:
                entry = [FAILS, *blank[1:]]
            table[column, key.attempt - 1] = entry
        return table.items()

    def _truth(self, written: Json) -> tuple[int, int]:
        touched = values = 0
        for key in written:
            for bit, condition in self._readers.get(key, ()):
                touched |= bit
                values |= bit * condition.holds(written)
        return touched, values

    def _initial_truth(self, run: Run) -> int:
        context = initial_context(run.input)
        return sum(1 << bit for c, bit in self._conditions.items() if not c or c.holds(context))

    def _words(self, bits: int) -> list[int]:
        return [bits >> (WIDTH * word) & 0xFFFFFFFF for word in range(self._word_count)]


def _limit(value: int | None) -> int:
    return NEVER if value is None else min(value, NEVER)


def _limits(run: Run) -> list[int]:
    budgets, supersteps = run.env.budgets, run.env.budgets.supersteps
    if budgets.max_wall_ms is not None:
        # Without asks, superstep k closes at checkpoint k's reading, so time is a count of steps.
        start = run.checkpoints[0].opened_ms
        readings = [start, *(point.closed_ms for point in run.checkpoints)]
        late = [k for k, reading in enumerate(readings) if reading - start >= budgets.max_wall_ms]
        supersteps = min([supersteps, *late])
    cancel_at = run.first_canceled.superstep if run.first_canceled else None
    return [*map(_limit, (cancel_at, supersteps, budgets.max_tokens, budgets.max_usd_micros))]
