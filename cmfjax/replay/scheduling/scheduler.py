"""The scheduler: a pure function with no clock, no randomness and no I/O."""

from collections.abc import Iterable
from typing import Any

from cmfjax._io.files import Json
from cmfjax.replay import messages as m
from cmfjax.replay.plans.reducers import merge, writes
from cmfjax.replay.scheduling.draft import Draft
from cmfjax.replay.scheduling.edges import follow_edges
from cmfjax.replay.scheduling.fanout import resolve_task, spawn_tasks
from cmfjax.replay.scheduling.turns import Flow, due_flows
from cmfjax.replay.state import SPENDING, Env, PendingAsk, Record, State
from cmfjax.replay.values.frozen import FrozenDict, frozen

PARKED_ASKS = "$parked_asks"
_INBOX = "$inbox"


def step(env: Env, state: State, events: Iterable[m.Event]) -> tuple[State, list[m.Command]]:
    """Apply `events` in order, and advance until the run needs something from outside."""
    if state.outcome is not None:
        return state, []
    run, paused = Draft(env, state), False
    for event in events:
        paused |= isinstance(event, m.PauseRequested)
        _apply(run, event, state.clock_ms)
    if run.record is not None:
        _advance(run)
    while run.record is None:
        if outcome := _ending(run):
            run.outcome = frozen(outcome)
            final = Record(run.superstep, run.clock_ms).to_json(run.clock_ms)
            run.commands.append(m.WriteCheckpoint(run.freeze(), final))
        if outcome or paused:
            break
        _open(run)
        _advance(run)
    return run.freeze(), run.commands


def initial_context(value: Any) -> Json:
    return value if isinstance(value, dict) else {"input": value}


def _apply(run: Draft, event: m.Event, previous_reading: int) -> None:
    match event:
        case m.ClockReading():
            run.clock_ms = max(run.clock_ms, event.unix_ms)
        case m.EffectResolved():
            _resolve(run, event.key, event.outcome)
        case m.Start():
            run.context, run.node_state[0] = frozen(initial_context(event.input)), "Ready"
        case m.ResponseSettled() if event.call_id in run.pending_asks:
            key = run.pending_asks[event.call_id].key
            _drop_asks(run, [event.call_id])
            _resolve(run, key, event.outcome)
        case m.AskForwarded() if event.call_id in run.pending_asks:
            key, node, _ = run.pending_asks[event.call_id]
            if run.env.executors[node].kind == "subgraph":
                _drop_asks(run, [id_ for id_, ask in run.pending_asks.items() if ask.key == key])
                run.node_state[node] = "Dispatched"
                run.commands.append(m.Effect(key, run.env.executors[node], run.context))
        case m.CancelSeen():
            run.cancel = run.cancel or (event.principal, event.reason)
        case m.InputSeen():
            run.inbox, run.inputs_seen = (*run.inbox, frozen(event.message)), run.inputs_seen + 1
        case m.Resumed() if run.record is None:
            run.paused_at = previous_reading if run.paused_at is None else run.paused_at


def _drop_asks(run: Draft, call_ids: list[str]) -> None:
    for call_id in call_ids:
        del run.pending_asks[call_id]
    run.announced_asks = run.announced_asks.difference(call_ids)


def _resolve(run: Draft, key: m.Key, outcome: m.Outcome) -> None:
    if key not in run.outstanding:
        return
    run.outstanding.remove(key)
    run.spent["journal_grains"] += 2
    run.spent["storage_bytes"] += outcome.journal_bytes
    if isinstance(outcome, m.Completed):
        for name in SPENDING:
            run.spent[name] += getattr(outcome, name)
        outcome = m.Completed(frozen(outcome.result), input_tokens=outcome.input_tokens)
    node = run.plan.index[key.node]
    if run.env.executors[node].kind == "abstract":
        if (flow := Flow(run, node, key.task_path)).is_open:  # it may have failed meanwhile
            flow.resolve(key, outcome)
    elif key.task_path:
        resolve_task(run, key.task_path, outcome)
    elif isinstance(outcome, m.Failed):
        tries = run.attempt[node] - run.attempt_base[node]
        if outcome.retryable and tries <= run.plan.retries[node] and not run.cancel:
            run.node_state[node] = "Ready"
        else:
            run.fail(node, outcome)
    elif run.env.executors[node].kind == "subgraph" and (asks := _child_asks(outcome.result)):
        _await(run, node, key._replace(effect_seq=key.effect_seq + 1), asks)
    else:
        run.node_state[node], run.results[node] = "DoneOk", outcome.result


def _child_asks(result: Any) -> list[Json]:
    asks = result.get(PARKED_ASKS) if isinstance(result, dict) else None
    if not isinstance(asks, list):
        return []
    return [a for a in asks if isinstance(a, dict) and isinstance(a.get("tool_call_id"), str)]


def _await(run: Draft, node: int, key: m.Key, asks: list[Json]) -> None:
    run.node_state[node] = "AwaitingClient"
    run.outstanding.add(key)
    run.pending_asks |= {ask["tool_call_id"]: PendingAsk(key, node, ask) for ask in asks}


def _queued(run: Draft) -> list[str]:
    if not run.send_tasks:
        return []
    return sorted(path for path, task in run.send_tasks.items() if task.state == "Queued")


def _ending(run: Draft) -> str | Json | None:
    if run.cancel:
        return {"Canceled": {"by": run.cancel[0], "reason": run.cancel[1]}}
    if run.exhausted:
        return {"BudgetExhausted": {"axis": run.exhausted}}
    if run.failed:
        return {"Failed": {"node": run.plan.nodes[run.failed[0]], "detail": run.failed[1]}}
    if "Ready" in run.node_state or _queued(run):
        axis = run.env.budgets.exhausted(run.spent)
        return {"BudgetExhausted": {"axis": axis}} if axis else None
    out_edges = run.plan.out_edges
    done = [node for node, state in enumerate(run.node_state) if state == "DoneOk"]
    if any(not out_edges[node] for node in done):
        return "Completed"
    stuck = [node for node in done if not any(run.edge_fired[e] for e in out_edges[node])]
    waiting = [node for node, state in enumerate(run.node_state) if state == "Waiting"]
    return {"Stalled": {"node": run.plan.nodes[[*stuck, *waiting, 0][0]]}}


def _open(run: Draft) -> None:
    run.superstep += 1
    run.spent["supersteps"] += 1
    run.wall_open = run.clock_ms
    run.record = Record(run.superstep, run.clock_ms)
    if run.paused_at is not None:
        run.elapsed_ms += run.clock_ms - run.paused_at
        run.record, run.paused_at = run.record._replace(resumed_at=run.clock_ms), None
    if _INBOX in run.context:
        run.context = FrozenDict(item for item in run.context.items() if item[0] != _INBOX)
    if run.inbox:
        run.context, run.inbox = frozen(run.context | {_INBOX: list(run.inbox)}), ()


def _advance(run: Draft) -> None:
    if run.abstract_flows and not (run.cancel or run.exhausted):
        for flow in due_flows(run):
            flow.advance()
    if not (run.cancel or run.exhausted) and ("Ready" in run.node_state or run.send_tasks):
        _dispatch(run)
    if run.outstanding.difference([pending.key for pending in run.pending_asks.values()]):
        return
    if run.cancel:
        _drop_asks(run, list(run.pending_asks))
        run.outstanding.clear()
    if run.outstanding:
        _park(run)
    else:
        _close(run)


def _dispatch(run: Draft) -> None:
    assert run.record is not None
    nodes, tasks = [], []
    for node in [node for node, state in enumerate(run.node_state) if state == "Ready"]:
        run.attempt[node] += 1
        run.node_state[node] = "Dispatched"
        nodes.append((node, run.attempt[node]))
        _emit(run, node, "", run.attempt[node], run.context)
    for path in _queued(run):
        task = run.send_tasks[path]
        run.send_tasks[path] = task._replace(attempt=task.attempt + 1, state="Running")
        tasks.append((path, task.attempt + 1))
        _emit(run, task.node_idx, path, task.attempt + 1, task.input)
    superstep, opened, resumed, earlier, earlier_tasks = run.record
    run.record = Record(superstep, opened, resumed, (*earlier, *nodes), (*earlier_tasks, *tasks))


def _emit(run: Draft, node: int, path: str, attempt: int, value: Any) -> None:
    executor, ttl = run.env.executors[node], run.env.ask_ttl_sec
    if executor.kind == "abstract":
        Flow(run, node, path).start(value)
        return
    key = m.Key(path, run.plan.nodes[node], attempt)
    run.outstanding.add(key)
    run.commands.append(m.Effect(key, executor, value))
    if executor.kind == "client":
        ask = {
            "tool_call_id": key.call_id(run.run_id),
            "node": key.node,
            "tool_name": executor.tool_name,
            "input": value,
            "expires_at_sec": None if ttl is None else run.clock_ms // 1000 + ttl,
            "approval": True,
        }
        _await(run, node, key, [frozen(ask)])


def _park(run: Draft) -> None:
    assert run.record is not None
    if run.wall_open is not None:
        run.spent["wall_ms"] += run.clock_ms - run.wall_open
        run.wall_open, run.paused_at = None, run.clock_ms
    if not run.announced_asks.issuperset(run.pending_asks):
        run.announced_asks = run.announced_asks.union(run.pending_asks)
        run.commands.append(m.WriteCheckpoint(run.freeze(), run.record.to_json(run.clock_ms)))


def _close(run: Draft) -> None:
    assert run.record is not None
    decisions = run.record.to_json(run.clock_ms)
    if not (run.failed or run.cancel) and (spawns := spawn_tasks(run)):
        decisions["spawns"] = spawns
    finished = sorted(run.results.items()) + [
        (run.send_tasks[path].node_idx, result) for path, result in sorted(run.send_results.items())
    ]
    for node, result in finished:
        run.context = merge(run.context, writes(run.plan.nodes[node], result), run.plan.reducers)
    if not (run.failed or run.cancel):
        decisions["edges"] = follow_edges(run)
    if run.wall_open is not None:
        run.spent["wall_ms"] += run.clock_ms - run.wall_open
    elif run.paused_at is not None:
        run.elapsed_ms += run.clock_ms - run.paused_at
    run.wall_open = run.paused_at = run.record = None
    run.results, run.send_results = {}, {}
    run.commands.append(m.WriteCheckpoint(run.freeze(), decisions))
