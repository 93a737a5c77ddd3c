import json
import random
from collections import Counter
from dataclasses import replace

from cmfjax.replay import Plan, Runner, load, shadow
from cmfjax.replay.sweep import OUTCOMES, VERDICTS, sweep
from tests.replay.generate import mutate, random_plan, random_recording


def assert_equals_shadow(recording, plans):
    swept = sweep(recording, plans)
    for i, plan in enumerate(plans.values()):
        for j, row in enumerate(shadow(recording, plan)["runs"]):
            found = {
                "candidate_outcome": OUTCOMES[swept.outcome[i, j]],
                "verdict": VERDICTS[swept.verdict[i, j]],
                "supersteps": swept.supersteps[i, j],
                "effects_replayed": swept.effects_replayed[i, j],
            }
            assert found == {name: row[name] for name in found}, (plan.to_json(), row)
            assert swept.spent[i, j].tolist() == list(row["candidate_spent"].values())
    return swept


def test_the_sweep_equals_the_pure_scheduler_on_random_plans(tmp_path):
    rng, plans, runs = random.Random(0), {}, []
    for family in range(12):
        body = random_plan(rng, rng.randint(2, 8))
        recording = random_recording(tmp_path / "runs.db", rng, body, 6, name=f"{family}-")
        for number, variant in enumerate([body, *(mutate(rng, body) for _ in range(5))]):
            plans[f"{family}-{number}"] = Plan.from_json(variant)
        runs = recording.runs
    swept = assert_equals_shadow(recording, plans)
    assert set(swept.outcome.flat) == set(range(1, len(OUTCOMES)))
    assert set(swept.verdict.flat) == set(range(len(VERDICTS)))
    assert sum(row["array_runs"] for row in swept.ranking()) > 0.8 * len(plans) * len(runs)


def test_the_limits_of_the_arrays_and_more_conditions_than_one_word_holds(tmp_path):
    def chain(length, offset):
        nodes = [f"n{i}" for i in range(length)]
        edges = [
            {"src": nodes[i], "dst": nodes[i + 1], "cond": f"x != {i + offset}"}
            for i in range(length - 1)
        ]
        loop = {"src": nodes[-1], "dst": "n0", "max_cycles": 1}
        return Plan.from_json({"nodes": nodes, "edges": [*edges, loop]})

    runner = Runner(tmp_path / "runs.db", {f"n{i}": lambda _: None for i in range(33)})
    for x in (3, 30, 50, 99):
        runner.run(chain(32, 0), f"x{x}", {"x": x})
    plans = {"own": chain(32, 0), "shifted": chain(32, 31), "long": chain(33, 0)}
    swept = assert_equals_shadow(load(tmp_path / "runs.db"), plans)
    assert swept.pure == ({}, {}, {"more than 32 nodes or edges": 4})


def test_what_does_not_fit_arrays_uses_the_pure_scheduler_and_says_why(shared):
    reasons = Counter()
    for name in ("ask", "fanout", "subgraph", "diamond"):
        path = shared / "areev" / "scenarios" / f"{name}.json"
        candidates = json.loads(path.read_text())["candidates"]
        plans = {c["name"]: Plan.from_json(c["plan"]) for c in candidates if "report" in c}
        reasons += sum(map(Counter, assert_equals_shadow(load(path), plans).pure), Counter())
    assert set(reasons) == {"an ask", "fan-out", "a subgraph's ask", "a condition on a reduced key"}


def test_a_run_without_checkpoints_earns_no_score(tmp_path):
    plan = Plan.from_json({"nodes": ["a"]})
    Runner(tmp_path / "runs.db", {"a": dict}).run(plan, "r")
    recording = load(tmp_path / "runs.db")
    recording = replace(recording, runs=(replace(recording.runs[0], checkpoints=()),))
    assert assert_equals_shadow(recording, {"own": plan}).ranking()[0]["out_of_support"] == 1


def test_the_command_ranks_the_candidates(tmp_path, cli):
    def check(context):
        raise TimeoutError

    edge = {"src": "a", "dst": "check", "cond": "risky"}
    body = {"nodes": ["a", "check", "b"], "edges": [edge, {"src": "a", "dst": "b"}]}
    runner = Runner(tmp_path / "runs.db", {"a": dict, "b": dict, "check": check})
    for number, risky in enumerate((True, False, False)):
        runner.run(Plan.from_json(body), f"r{number}", {"risky": risky})
    plans = {
        "stall": {"nodes": ["a", "b"], "edges": [{"src": "a", "dst": "b", "cond": "never"}]},
        "retry": body | {"retries": {"check": 1}},
        "own": body,
        "skip": {"nodes": ["a", "b"], "edges": body["edges"][1:]},
    }
    for name, plan in plans.items():
        (tmp_path / name).write_text(json.dumps(plan))
    command = ["replay", "sweep", tmp_path / "runs.db", *(tmp_path / name for name in plans)]
    ranked = [row["candidate"] for row in cli(*command, "--json").json["candidates"]]
    assert ranked == [str(tmp_path / name) for name in ("skip", "own", "retry", "stall")]
    assert cli(*command).out.splitlines()[1].split()[1:5] == ["2", "1", "0", "0"]
