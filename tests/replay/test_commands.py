import json
import sqlite3
from contextlib import closing

import pytest

from cmfjax.errors import FormatError
from cmfjax.replay import Ask, Completed, Plan, Runner, load, shadow, verify
from tests.replay.generate import chain

TOOLS = {"a": lambda _: {"n": 1}, "b": lambda _: Completed(None, usd_micros=7), "spare": dict}


@pytest.fixture
def store(tmp_path):
    for run_id in ("old", "new"):
        Runner(tmp_path / "runs.db", TOOLS).run(chain("a", "b"), run_id)
    return tmp_path / "runs.db"


def execute(store, query, *values):
    with closing(sqlite3.connect(store)) as db, db:
        assert db.execute(query, values).rowcount


def shadow_by_cli(cli, store, body, *flags):
    store.with_name("plan.json").write_text(json.dumps(body), encoding="utf-8-sig")
    return cli("replay", "shadow", store, "--plan", store.with_name("plan.json"), *flags)


def test_a_changed_result_fails_verify_at_its_superstep_and_field(store, cli):
    assert cli("replay", "verify", store).code == 0
    change = "UPDATE records SET fields = replace(fields, ?, ?) WHERE run_id = 'new'"
    execute(store, change, r"\"n\": 1", r"\"n\": 1.0")
    outcome = cli("replay", "verify", store, "--json")
    old, new = outcome.json["runs"]
    assert (outcome.code, old["verified"], new["verified"]) == (1, True, False)
    assert (new["first_difference"]["superstep"], new["first_difference"]["field"]) == (
        1,
        "context.n",
    )
    rows = shadow(load(store), chain("a", "b"))["runs"]
    assert [row["identity"]["consistent"] for row in rows] == [True, False]
    with pytest.raises(FormatError, match="damaged at superstep 1"):
        Runner(store, TOOLS).run(chain("a", "b"), "new")


def test_a_truncated_or_malformed_journal_names_the_place(store, cli):
    execute(store, 'DELETE FROM records WHERE resolved AND fields LIKE \'%"node": "b"%\'')
    assert (
        "superstep 2: the journal has no result for b@1#0/tool"
        in cli("replay", "verify", store).out
    )
    execute(store, "UPDATE records SET fields = replace(fields, 'clock_open_ms', 'x')")
    outcome = cli("replay", "verify", store)
    assert outcome.code == 2
    assert "run 'old': checkpoints[0]: clock_open_ms is missing" in outcome.err
    store.write_bytes(store.read_bytes()[:6000])
    assert f"cannot use the journal {store}" in cli("replay", "verify", store).err
    store.write_text('{"runs": [\n{"run_id"')
    assert "line 2 column 10" in cli("replay", "verify", store).err


def test_a_shadow_leaves_the_stores_bytes_alone(store, cli):
    before = store.read_bytes()
    outcome = shadow_by_cli(cli, store, {"nodes": ["a"]}, "--json", "--last", 1)
    [row] = outcome.json["runs"]
    assert (outcome.code, row["run_id"], row["verdict"]) == (0, "new", "same")
    assert (row["incumbent_spent"]["usd_micros"], row["candidate_spent"]["usd_micros"]) == (7, 0)
    assert store.read_bytes() == before


def test_a_worse_plan_exits_1_and_an_invalid_one_2(store, cli):
    edges = [{"src": "a", "dst": "b", "cond": "n == 2"}]
    outcome = shadow_by_cli(cli, store, {"nodes": ["a", "b"], "edges": edges})
    assert (outcome.code, "0 same, 0 better, 2 worse" in outcome.out) == (1, True)
    outcome = shadow_by_cli(cli, store, {"nodes": ["a", "b"]})
    assert (outcome.code, "RUN-E003" in outcome.err, "plan.json" in outcome.err) == (2, True, True)


def test_rebound_and_model_driven_nodes_are_out_of_support(store):
    recording = load(store)
    [spare] = [key for key, tool in recording.catalog.tools.items() if tool["tool_name"] == "spare"]
    plans = chain("a", "b", bindings={"b": spare}), chain("a", "think")
    missing = [shadow(recording, plan)["runs"][0]["out_of_support"] for plan in plans]
    assert missing == [["b@1#0/tool"], ["think@1#0/llm"]]


def test_two_parallel_asks_with_one_unanswered_are_out_of_support(tmp_path):
    edges = [{"src": "a", "dst": "yes"}, {"src": "a", "dst": "never"}]
    plan = Plan.from_json({"nodes": ["a", "yes", "never"], "edges": edges})
    runner = Runner(tmp_path / "runs.db", {"a": dict, "yes": Ask(), "never": Ask()})
    runner.respond(next(a for a in runner.run(plan, "r").asks if a["node"] == "yes"), True)
    [row] = shadow(load(tmp_path / "runs.db"), plan)["runs"]
    assert (row["verdict"], row["out_of_support"]) == ("out_of_support", ["never@1#0/tool"])


def test_a_shadow_that_scores_nothing_exits_1(store, cli):
    outcome = shadow_by_cli(cli, store, {"nodes": ["spare"]}, "--json")
    assert (outcome.code, outcome.json["no_worse"]) == (1, False)
    assert "no run could be scored" in outcome.err


def test_a_candidate_can_be_named_by_its_stored_hash(store, cli):
    address = chain("a", "b").address
    report = cli("replay", "shadow", store, "--plan", address, "--json").json
    assert (report["candidate_plan"], report["totals"]["same"]) == (address, 2)
    outcome = cli("replay", "shadow", store, "--plan", "0" * 64)
    assert (outcome.code, "RUN-E004" in outcome.err, address in outcome.err) == (2, True, True)


def test_a_journal_grows_in_step_with_its_chain(tmp_path):
    sizes = []
    for count in (30, 300):
        names, path = [f"n{i:03}" for i in range(count)], tmp_path / f"{count}.db"
        Runner(path, dict.fromkeys(names, lambda _: 1)).run(chain(*names), "r")
        with closing(sqlite3.connect(path)) as db:
            sizes += db.execute("SELECT sum(length(fields)) FROM records").fetchone()
    assert sizes[1] < 11 * sizes[0]
    assert verify(load(path).runs[0]).verified


def test_a_patch_that_does_not_fit_names_its_checkpoint(store):
    damage = "json_set(fields, '$.patch.attempt', json_object('7', json_array(1)))"
    execute(store, f"UPDATE records SET fields = {damage} WHERE fields LIKE '%\"patch\"%'")
    with pytest.raises(FormatError, match=r"checkpoints\[1\]: its patch is damaged"):
        load(store)
