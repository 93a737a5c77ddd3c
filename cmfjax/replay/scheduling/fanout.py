"""Fan-out: a result's `$send` list becomes tasks of another node."""

from typing import Any

from cmfjax.replay.messages import Completed, Failed, Outcome
from cmfjax.replay.scheduling.draft import Draft
from cmfjax.replay.state import Task
from cmfjax.replay.values.frozen import frozen

SEND = "$send"
_MAX_SENDS, _MAX_ORDINAL = 4096, 9999


def spawn_tasks(run: Draft) -> list[list[Any]]:
    """Take `$send` out of the buffered results. Returns `[path, node]` for each new task."""
    requests = []
    for node, result in sorted(run.results.items()):
        if isinstance(result, dict) and SEND in result:
            requests.append((node, "", result[SEND]))
            run.results[node] = {key: value for key, value in result.items() if key != SEND}
    for path, result in sorted(run.send_results.items()):
        if isinstance(result, dict) and SEND in result:
            requests.append((run.send_tasks[path].node_idx, path, result[SEND]))
            run.send_results[path] = {key: value for key, value in result.items() if key != SEND}

    counters, tasks = dict(run.spawn_counter), {}
    for spawner, parent, entries in requests:
        if problem := _problem(run, spawner, entries, counters.get(parent, 0)):
            run.fail(spawner, Failed("executor_error", f"{SEND} {problem}"))
            return []
        for entry in entries:
            ordinal = counters.get(parent, 0)
            counters[parent] = ordinal + 1
            target = run.plan.index[entry["node"]]
            tasks[f"{parent}/{ordinal:04}"] = Task(target, frozen(entry.get("input", {})))
    run.spawn_counter = counters
    run.send_tasks |= tasks
    for task in tasks.values():
        run.node_state[task.node_idx] = "Dispatched"
    return [[path, task.node_idx] for path, task in tasks.items()]


def _problem(run: Draft, spawner: int, entries: Any, spawned: int) -> str | None:
    if not isinstance(entries, list):
        return "must be an array"
    if len(entries) > _MAX_SENDS or spawned + len(entries) > _MAX_ORDINAL + 1:
        return f"is limited to {_MAX_SENDS} entries, and {_MAX_ORDINAL + 1} tasks in all"
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(name := entry.get("node"), str):
            return "has an entry without a node"
        # These three texts become part of the state, so they are the ones areev records.
        if (target := run.plan.index.get(name)) is None:
            return f"targets unknown node '{name}'"
        if target == spawner:
            return f"target '{name}' is the spawner itself"
        if run.env.executors[target].kind not in ("host", "abstract"):
            return f"target '{name}' is not a Host tool or abstract node"
    return None


def resolve_task(run: Draft, path: str, outcome: Outcome) -> None:
    task = run.send_tasks[path]
    run.send_tasks[path] = task._replace(state="Done")
    if isinstance(outcome, Completed):
        run.send_results[path] = outcome.result
        # Tasks finish in order of path, so an unfinished one is found soonest from the end.
        if run.node_state[task.node_idx] == "Dispatched" and all(
            other.state == "Done" or other.node_idx != task.node_idx
            for other in reversed(run.send_tasks.values())
        ):
            run.node_state[task.node_idx], run.results[task.node_idx] = "DoneOk", None
    elif outcome.retryable and task.attempt <= run.plan.retries[task.node_idx] and not run.cancel:
        run.send_tasks[path] = task._replace(state="Queued")
    else:
        run.fail(task.node_idx, outcome, path)
