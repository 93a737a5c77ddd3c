"""Copying runs out of an areev store, through areev's own Python package."""

import json
import re
from pathlib import Path
from typing import Any

from cmfjax._io.files import Json, StrPath
from cmfjax._io.progress import Progress, silent
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.replay.journals.runs import VERSION, Recording

_HARNESS = "agent:harness"
_SCAN, _PAGE = 100_000, 1000  # the most records that areev will search, and return
_CHILD_SUFFIX = re.compile(r"~[0-9a-f]{16}$")
_PLAN_FIELDS = ("nodes", "edges", "bindings", "retries", "reducers", "reads", "llm")
_ARGUMENT_FIELDS = ("strict", "input_schema", "locked_params")


def import_runs(
    path: StrPath,
    plan_hash: str | None = None,
    limit: int = 20,
    progress: Progress = silent,
    *,
    namespace: str | None = None,
) -> Json:
    """The newest `limit` runs of one plan, oldest first, in the layout that `load` reads.

    The default plan is that of the newest run that is not a subgraph's. With `namespace`,
    runs journaled in any other are passed over.
    """
    if limit < 1:
        raise InputError(f"the number of runs must be at least 1, not {limit}")
    if not Path(path).is_file():
        raise InputError(f"cannot read {path}: there is no such file")
    try:
        import areev
    except ImportError:
        raise UnsupportedError(
            "reading an areev store needs: pip install 'cmfjax[areev]'"
        ) from None
    try:
        db = areev.Areev(str(path), telemetry="off", read_only=True)
        db.set_max_limit(_SCAN)
        body = _export(db, plan_hash, limit, progress, namespace)
    except InputError:
        raise
    except (ValueError, RuntimeError, OSError) as error:
        raise FormatError(f"areev cannot read {path}: {error}") from None
    Recording.from_json(body, str(path))
    return body


def _recall(db: Any, query: str) -> list[Json]:
    return json.loads(db.cal(f"RECALL {query} LIMIT {_PAGE}"))["grains"]


def _export(
    db: Any, plan_hash: str | None, limit: int, progress: Progress, only: str | None
) -> Json:
    states = f'states WHERE namespace = "{_HARNESS}"'
    newest = {grain["hash"]: [grain] for grain in _recall(db, states)}
    runs: list[Json] = []
    namespaces: set[str] = set()
    seen: dict[str, None] = {}
    for run_id in json.loads(db.run_list(_SCAN)):
        link = json.loads(db.latest(f"run:{run_id}", "mg:harness", ns=_HARNESS) or "null")
        if only is not None and (not link or link["fields"]["run_ns"] != only):
            continue
        address = link["fields"]["object"] if link else ""
        found = newest.get(address) or _recall(db, f"{states} AND hash = {json.dumps(address)}")
        if not found:
            raise InputError(f"run '{run_id}' has no manifest among the newest {_SCAN} records")
        manifest = found[0]["fields"]["context"]["areev_run"]
        seen[manifest["plan_hash"]] = None
        if plan_hash is None and not _CHILD_SUFFIX.search(run_id):
            plan_hash = manifest["plan_hash"]
        if manifest["plan_hash"] == plan_hash:
            namespaces.add(namespace := link["fields"]["run_ns"])
            runs.append({"run_id": run_id, "manifest": manifest, **_records(db, run_id, namespace)})
            progress("Importing runs", len(runs), limit)
            if len(runs) == limit:
                break
    if not runs:
        known = ", ".join(seen) or "none"
        wanted = f" of the plan {plan_hash}" if plan_hash else ""
        wanted += "" if only is None else f" in the namespace '{only}'"
        raise InputError(f"there is no run{wanted}; plans with runs: {known}")

    tools, workflows = [], {}
    for namespace in sorted(namespaces):
        where = f"WHERE namespace = {json.dumps(namespace)}"
        tools += _recall(db, f'tools {where} AND kind = "definition"')[::-1]
        own = _recall(db, f"workflows {where} AND hash = {json.dumps(plan_hash)}")
        for grain in own + _recall(db, f"workflows {where}"):
            plan = grain["fields"]
            workflows[grain["hash"]] = {name: plan[name] for name in _PLAN_FIELDS if name in plan}
    definitions = {
        grain["hash"]: {
            "tool_name": grain["fields"]["tool_name"],
            "executor_kind": grain["fields"].get("executor_kind", "host"),
        }
        | {name: grain["fields"][name] for name in _ARGUMENT_FIELDS if name in grain["fields"]}
        for grain in sorted(tools, key=lambda grain: grain["fields"]["created_at"])
    }
    if plan_hash not in workflows:
        raise InputError(f"the plan {plan_hash} is not in the namespace of its runs")
    return {
        "version": VERSION,
        "plan_hash": plan_hash,
        "plan": workflows[plan_hash],
        "tools": definitions,
        "workflows": workflows,
        "runs": runs[::-1],
    }


def _records(db: Any, run_id: str, namespace: str) -> Json:
    sections: Json = {"journal": [], "checkpoints": []}
    after = 0
    while after is not None:
        page = json.loads(db.run_grains(run_id, after_seq=after, limit=500, ns=namespace))
        for entry in page["entries"]:
            fields = entry["grain"]["fields"]
            section = "checkpoints" if fields.get("checkpoint") else "journal"
            sections[section].append({"fields": fields})
        after = page["next_after_seq"]
    return sections
