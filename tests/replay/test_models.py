"""Nodes that a model drives: against areev's own runs, and live."""

import json
import lzma

import pytest

from cmfjax.errors import InputError, UnsupportedError
from cmfjax.replay import (
    Budgets,
    Completed,
    ModelLimits,
    Plan,
    Recording,
    Runner,
    StrictTool,
    load,
    shadow,
    verify,
)
from cmfjax.replay.sweep import VERDICTS, sweep
from cmfjax.replay.values.comparison import first_difference
from cmfjax.routing import Lanes
from tests.replay import stand_in
from tests.replay.generate import Crash, chain
from tests.support import peers, tiny


def assert_matches_areev(body):
    recording = Recording.from_json(body)
    assert all(body["verdicts"])
    for run in recording.runs:
        result = verify(run)
        assert (result.mismatch, len(result.matched)) == (None, len(run.checkpoints)), run.run_id
    for address, theirs in body["shadows"].items():
        assert first_difference(theirs, shadow(recording, address)) is None
    return recording


@pytest.fixture
def recorded():
    return json.loads(lzma.decompress(stand_in.RECORDED.read_bytes()))


def test_recorded_runs_verify_and_shadow_as_in_areev(recorded):
    runs = assert_matches_areev(recorded).runs
    assert {run.status for run in runs} == {"completed", "failed", "budget_exhausted"}
    text = json.dumps(recorded)
    for rule in ("schema violation", "Unknown tool(s)", "Areev fold", "truncated", "RUN-E024"):
        assert rule in text


@pytest.mark.areev
def test_fresh_runs_verify_and_shadow_as_in_areev(tmp_path):
    try:
        import areev
    except ImportError:
        peers.require(False, "areev is not installed")
    assert_matches_areev(stand_in.record(areev, tmp_path, 1, 25))


def test_a_changed_turn_or_schema_fails_verify(recorded):
    def failures():
        return sum(not verify(run).verified for run in Recording.from_json(recorded).runs)

    [strict] = [tool for tool in recorded["tools"].values() if tool.get("strict")]
    strict["strict"] = False
    assert failures()
    strict["strict"] = True
    records = (entry["fields"] for entry in recorded["runs"][0]["journal"])
    next(r for r in records if r.get("usage_input_tokens"))["usage_input_tokens"] += 1
    assert failures() == 1


def test_a_sweep_agrees_with_the_shadows(recorded):
    recording = Recording.from_json(recorded)
    found = sweep(
        recording, {name: recording.catalog.plan_at(name) for name in recorded["shadows"]}
    )
    for verdicts, report in zip(found.verdict, recorded["shadows"].values(), strict=True):
        assert [VERDICTS[v] for v in verdicts] == [row["verdict"] for row in report["runs"]]


def test_one_unsupported_run_does_not_stop_a_report(recorded):
    recorded["runs"][0]["manifest"]["decider"] = {"provider": "other"}
    recording = Recording.from_json(recorded)
    first, *others = shadow(recording, recorded["plan_hash"])["runs"]
    assert (first["verdict"], "decision backend" in first["note"]) == ("out_of_support", True)
    assert {row["verdict"] for row in others} == {"same"}
    assert "decision backend" in verify(recording.runs[0]).mismatch.message
    with pytest.raises(UnsupportedError, match="'response' of 'a'"):
        shadow(recording, Plan.from_json({"nodes": ["a"], "llm": {"a": {"response": {}}}}))


def calling(**arguments):
    return {"tool_calls": [{"id": "1", "name": "double", "arguments": arguments}]}


def test_a_live_model_corrects_its_call_and_no_turn_runs_twice(tmp_path):
    replies, turns, doubled = [calling(n="x"), calling(n=4), Crash, '{"n": 9}'], [], []

    def model(turn):
        turns.append(turn)
        if (reply := replies.pop(0)) is Crash:
            raise Crash
        return Completed(reply, input_tokens=10, output_tokens=2, usd_micros=5)

    def double(arguments):
        doubled.append(arguments["n"])
        return 2 * arguments["n"]

    tool = StrictTool(double, {"properties": {"n": {"type": "integer"}}}, "Twice n")
    runner, plan = (
        Runner(tmp_path / "runs.db", {"double": tool}, model=model),
        chain("think", "double"),
    )
    with pytest.raises(Crash):
        runner.run(plan, "r")
    state = runner.run(plan, "r")
    assert (state.context, doubled, state.spent["usd_micros"]) == (
        {"n": 9, "double": 18},
        [4, 9],
        15,
    )
    assert [tool["description"] for tool in turns[0]["tools"]] == ["Twice n"]
    assert "schema violation: type" in turns[1]["messages"][-1]["content"]
    assert turns[3]["messages"][-1]["content"] == 8
    assert verify(load(tmp_path / "runs.db").runs[0]).verified


@pytest.mark.parametrize(
    ("budgets", "axis", "turns"),
    [
        (Budgets(max_tokens=7), "Tokens", 0),
        (Budgets(max_tokens=27), "Tokens", 2),
        (Budgets(max_usd_micros=5), "Usd", 1),
    ],
)
def test_budgets_stop_a_model(tmp_path, budgets, axis, turns):
    reply = Completed("yes", input_tokens=8, output_tokens=2, usd_micros=5)
    runner, plan = Runner(tmp_path / "runs.db", {}, model=lambda _: reply), chain("a", "b", "c")
    state = runner.run(plan, "r", budgets=budgets, model_limits=ModelLimits(max_tokens=8))
    assert (state.outcome, state.spent["output_tokens"]) == (
        {"BudgetExhausted": {"axis": axis}},
        2 * turns,
    )
    [row] = shadow(load(tmp_path / "runs.db"), plan)["runs"]
    assert (row["candidate_outcome"], row["identity"]["consistent"]) == ("budget_exhausted", True)


def test_a_reply_of_the_wrong_shape_fails_the_node_at_once(tmp_path):
    state = Runner(tmp_path / "runs.db", {}, model=lambda _: {"label": 1}).run(chain("a"), "r")
    assert ("not a model's reply" in state.failed[1], state.spent["journal_grains"]) == (True, 2)


def test_a_taught_file_chooses_the_branch(taught, tmp_path):
    lanes = Lanes(taught.path)

    def model(turn):
        prompt = turn["messages"][0]["content"]["state"]["prompt"]
        return lanes.run([prompt], turn["max_tokens"])[0].text

    edges = [{"src": "side", "dst": side, "cond": f'side == "{side}"'} for side in "ns"]
    plan = Plan.from_json({"nodes": ["side", "n", "s"], "edges": edges})
    runner = Runner(tmp_path / "runs.db", dict.fromkeys("ns", lambda _: True), model=model)
    for row in tiny.parcel_examples([3, 10]):
        value, limits = {"prompt": row["prompt"]}, ModelLimits(max_tokens=4)
        assert runner.run(plan, row["prompt"], value, model_limits=limits).context[row["response"]]
    assert [verify(run).verified for run in load(tmp_path / "runs.db").runs] == [True, True]


def test_a_strict_tool_refuses_a_schema_that_it_would_not_enforce():
    with pytest.raises(InputError, match="cannot check anyOf"):
        StrictTool(print, {"properties": {"n": {"anyOf": [{"type": "integer"}]}}})
