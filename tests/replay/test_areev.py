"""Against the real areev, on seeded random plans."""

import json
import random
import shlex

import pytest

from cmfjax.replay import Plan, load, shadow, verify
from cmfjax.replay.values.comparison import first_difference
from tests.replay.generate import mutate, random_plan, random_result
from tests.support import peers

pytestmark = pytest.mark.areev

# Each node prints the next line of its own script, and fails where the line is `fail`.
TOOL = (
    "cd {folder}; cat >/dev/null; f=$AREEV_TOOL_NAME; echo >>$f.calls; "
    'line=$(sed -n "$(wc -l <$f.calls)p" $f); '
    '[ "$line" = fail ] && exit 1; echo "${{line:-null}}"'
)


@pytest.fixture
def areev():
    try:
        import areev
    except ImportError:
        peers.require(False, "areev is not installed")
    return areev


def define(db, body, clients=()):
    bindings = {}
    for node in body["nodes"]:
        tool = {"tool_name": node, "kind": "definition", "tool_description": node}
        kind = {"executor_kind": "client"} if node in clients else {}
        bindings[node] = db.add("tool", json.dumps(tool | kind))
    body = body | {"bindings": bindings}
    return body, db.add("workflow", json.dumps(body))


def drive(db, rng, folder, body, address, run_id, fan_out):
    folder.mkdir()
    for node in body["nodes"]:
        results = [random_result(rng, body["nodes"] if fan_out else ()) for _ in range(6)]
        lines = ["fail" if rng.random() < 0.15 else json.dumps(result) for result in results]
        (folder / node).write_text("\n".join(lines) + "\n")
    tool = TOOL.format(folder=shlex.quote(str(folder)))
    reply = json.loads(db.run_start(address, run_id, json.dumps({"x": 1}), tool_cmd=tool))
    while "parked" in reply and rng.random() < 0.9:
        for ask in reply["parked"]["asks"]:
            answer, refuse = json.dumps(random_result(rng)), rng.random() < 0.1
            db.run_respond(run_id, ask["tool_call_id"], answer, "user:other", is_error=refuse)
        reply = json.loads(db.run_resume(run_id, tool_cmd=tool))


@pytest.mark.parametrize("seed", range(18))
def test_checkpoints_verdicts_and_rows_match(areev, tmp_path, cli, seed):
    rng, store = random.Random(seed), tmp_path / "areev.db"
    db = areev.Areev(str(store), ns="ops", telemetry="off")
    body = random_plan(rng, rng.randint(2, 7))
    body, address = define(db, body, clients=body["nodes"][1:2] if seed % 3 == 1 else ())
    ids = ["r0", "r1", "r2"]
    for run_id in ids:
        drive(db, rng, tmp_path / run_id, body, address, run_id, fan_out=seed % 3 == 2)
    verdicts = [json.loads(db.run_verify(run_id)) for run_id in ids]
    reports = [(body, json.loads(db.run_shadow(ids, plan=address)))]
    for draft in [mutate(rng, body) for _ in range(6)]:
        reports.append((draft, json.loads(db.run_shadow(ids, plan_body=json.dumps(draft)))))
    del db

    assert cli("replay", "import", store, "--out", tmp_path / "runs.json").code == 0
    recording = load(tmp_path / "runs.json")
    for run, theirs in zip(recording.runs, verdicts, strict=True):
        ours = verify(run)
        assert (ours.mismatch, theirs["verified"]) == (None, True)
        assert len(ours.matched) == len(run.checkpoints)
    for plan, theirs in reports:
        rows = shadow(recording, Plan.from_json(plan))["runs"]
        for row in rows if theirs["candidate_is_draft"] else ():
            row.pop("identity", None)
        assert first_difference(theirs["runs"], rows) is None, plan


def test_runs_that_an_operator_interrupted(areev, tmp_path, cli):
    db = areev.Areev(str(tmp_path / "areev.db"), ns="ops", telemetry="off")
    edges = [{"src": src, "dst": dst} for src, dst in ("ab", "ac", "cd")]
    _, address = define(db, {"nodes": list("abcd"), "edges": edges}, clients="bc")
    # What the operator does once both asks are raised; then areev's verdict, and ours.
    cases = {
        "answer answer": (False, False),
        "answer resume": (True, True),
        "answer answer input resume": (True, True),
        "answer answer pause resume": (True, True),
        "answer answer pause resume cancel resume": (True, True),
        "answer answer cancel resume": (False, True),
    }
    theirs = []
    for number, actions in enumerate(cases):
        run_id = f"r{number}"
        asks = json.loads(db.run_start(address, run_id, "{}", tool_cmd="cat"))["parked"]["asks"]
        for action in actions.split():
            if action == "answer":
                db.run_respond(run_id, asks.pop()["tool_call_id"], "{}", "user:other")
            else:
                arguments = {"resume": ["cat"], "input": ["hello"]}.get(action, [])
                getattr(db, f"run_{action}")(run_id, *arguments)
        theirs.append(json.loads(db.run_verify(run_id))["verified"])
    del db
    cli("replay", "import", tmp_path / "areev.db", "--out", tmp_path / "runs.json")
    ours = [verify(run).verified for run in load(tmp_path / "runs.json").runs]
    assert list(zip(theirs, ours, strict=True)) == list(cases.values())


def test_import_takes_the_newest_runs_of_one_plan_and_writes_nothing(areev, tmp_path, cli):
    store, out = tmp_path / "store" / "areev.db", tmp_path / "runs.json"
    store.parent.mkdir()
    db = areev.Areev(str(store), ns="ops", telemetry="off")
    first, second = (define(db, {"nodes": [name]})[1] for name in "ab")
    for number, plan in enumerate([first, first, second, first, second]):
        db.run_start(plan, f"r{number}", "{}", tool_cmd="cat")
    del db

    def contents():
        return {path: path.read_bytes() for path in store.parent.iterdir() if path.is_file()}

    before, command = contents(), ["replay", "import", store, "--out", out, "--force", "--json"]
    assert cli(*command).json["runs"] == ["r2", "r4"]
    assert cli(*command, "--of-plan", first, "--last", 2).json["runs"] == ["r1", "r3"]
    assert cli("replay", "verify", out).code == 0
    assert second in cli(*command, "--of-plan", "0" * 64).err
    assert contents() == before
    assert cli("replay", "import", out, "--out", tmp_path / "x.json").code == 2


def test_import_keeps_to_one_namespace(areev, tmp_path, cli):
    store = tmp_path / "areev.db"
    for namespace in ("ops", "test"):
        db = areev.Areev(str(store), ns=namespace, telemetry="off")
        db.run_start(define(db, {"nodes": ["a"]})[1], f"in-{namespace}", "{}", tool_cmd="cat")
        del db
    command = ["replay", "import", store, "--out", tmp_path / "runs.json", "--force", "--json"]
    assert cli(*command).json["runs"] == ["in-test"]
    assert cli(*command, "--namespace", "ops").json["runs"] == ["in-ops"]
    assert "in the namespace 'other'" in cli(*command, "--namespace", "other").err
