import copy
import itertools
import json
import pickle
import random
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.errors import InputError, LockedError, UnsupportedError
from cmfjax.replay import Ask, Budgets, Completed, Plan, Runner, State, load, shadow, step, verify
from tests.replay.generate import Crash, chain, random_plan, random_recording

KILLED = """
import os, signal, sys
from pathlib import Path
from cmfjax.replay import Plan, Runner
from tests.replay.generate import chain

log = Path(sys.argv[1], "log")

def write(context):
    with log.open("a") as stream:
        stream.write("line\\n")

def die(context):
    if sys.argv[2] == "die":
        os.kill(os.getpid(), signal.SIGKILL)

both = {"nodes": ["open", "write", "die"],
        "edges": [{"src": "open", "dst": "write"}, {"src": "open", "dst": "die"}]}
tools = {"open": dict, "write": write, "die": die, "inner": Plan.from_json(both)}
state = Runner(log.with_name("runs.db"), tools).run(chain("open", "inner"), "r")
assert state.status == "completed"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def all_verify(path):
    return [verify(run).mismatch for run in load(path).runs] == [None] * len(load(path).runs)


def test_a_finished_step_in_a_subgraph_is_not_repeated_after_kills(tmp_path, path, request):
    codes = [
        subprocess.run([sys.executable, "-c", KILLED, tmp_path, mode], cwd=request.config.rootpath)
        for mode in ("die", "die", "live", "live")
    ]
    assert [done.returncode for done in codes] == [-signal.SIGKILL] * 2 + [0, 0]
    assert (tmp_path / "log").read_text() == "line\n"
    assert all_verify(path)


@pytest.mark.parametrize("seed", range(2))
def test_runs_with_crashes_asks_cancels_and_fan_out_verify(tmp_path, seed):
    rng = random.Random(seed)
    for number in range(8):
        body = random_plan(rng, rng.randint(2, 7))
        recording = random_recording(tmp_path / f"{number}.db", rng, body, 5, unusual=True)
        for run in recording.runs:
            assert verify(run).mismatch is None, (body, run.run_id)
        for row in shadow(recording, Plan.from_json(body))["runs"]:
            assert row["identity"]["consistent"]
            assert row["verdict"] == "same" or "ask" in row["note"]


def test_fan_out_retries_and_reducers(path):
    failed = set()

    def square(task):
        if task not in failed:
            failed.add(task)
            raise TimeoutError
        return Completed({"total": task * task, "order": task}, input_tokens=10)

    tools = {"a": lambda _: {"$send": [{"node": "b", "input": n} for n in (3, 1, 2)]}, "b": square}
    plan = chain("a", "b", retries={"b": 1}, reducers={"total": "sum", "order": "append"})
    state = Runner(path, tools).run(plan, "r")
    assert (state.status, state.context) == ("completed", {"total": 14, "order": [3, 1, 2]})
    assert state.spent["input_tokens"] == 30


def test_a_bounded_loop_and_a_budget(path):
    edges = [{"src": "a", "dst": "a", "max_cycles": 4}]
    plan = Plan.from_json({"nodes": ["a"], "edges": edges, "reducers": {"a": "sum"}})
    runner = Runner(path, {"a": lambda _: 1})
    assert runner.run(plan, "free").context == {"a": 5}
    stopped = runner.run(plan, "tight", budgets=Budgets(max_supersteps=2))
    assert (stopped.outcome, stopped.context["a"]) == (
        {"BudgetExhausted": {"axis": "Supersteps"}},
        2,
    )


def test_an_ask_in_a_subgraph_parks_the_parent_until_answered(path):
    runner = Runner(path, {"a": dict, "sign": Ask(), "inner": chain("sign", "a")})
    plan = chain("a", "inner")
    [ask] = runner.run(plan, "r", {"sum": 3}).asks
    assert (ask["node"], ask["input"]) == ("sign", {"sum": 3})
    assert runner.run(plan, "r", {"sum": 3}).asks == [ask]
    runner.respond(ask, {"signed": True})
    with pytest.raises(InputError, match="answered already"):
        runner.respond(ask, {"signed": False})
    assert runner.run(plan, "r", {"sum": 3}).context == {"sum": 3, "signed": True}
    assert all_verify(path)


def test_an_expired_ask_is_asked_again_and_a_refusal_fails_the_run(path):
    now = [0]
    runner, plan = Runner(path, {"a": Ask()}, clock=lambda: now[0]), chain("a", retries={"a": 5})
    [first] = runner.run(plan, "r", ask_ttl_sec=1).asks
    now[0] = 2000
    with pytest.raises(InputError, match="expired"):
        runner.respond(first, True)
    [second] = runner.run(plan, "r", ask_ttl_sec=1).asks
    runner.respond(second, "no", refuse=True)
    assert runner.run(plan, "r", ask_ttl_sec=1).failed == (0, 'UserAborted: "no"')


def test_a_run_canceled_during_a_retry_verifies(path):
    attempts = itertools.count(1)

    def flaky(context):
        if next(attempts) == 1:
            raise RuntimeError
        runner.cancel("r", "enough")

    runner = Runner(path, {"a": flaky, "b": pytest.fail})
    assert runner.run(chain("a", "b", retries={"a": 2}), "r").status == "canceled"
    assert all_verify(path)


def test_a_tool_cannot_change_the_state_and_must_return_json(path):
    tools = {"a": lambda context: context["items"].append(1), "b": lambda _: float("nan")}
    state = Runner(path, tools).run(chain("a", "b"), "r", {"items": []})
    assert state.context == {"items": []}
    assert "not JSON" in state.outcome["Failed"]["detail"]


def test_a_resume_with_another_input_or_plan_is_refused(path):
    def crash(context):
        raise Crash

    runner = Runner(path, {"a": crash, "b": dict})
    with pytest.raises(Crash):
        runner.run(chain("a"), "r", {"rate": 1})
    with pytest.raises(InputError, match=r"another input\.rate"):
        runner.run(chain("a"), "r", {"rate": 1.0})
    with pytest.raises(InputError, match="another plan_hash"):
        runner.run(chain("a", "b"), "r", {"rate": 1})


def test_a_model_driven_node_is_refused_by_name_before_anything_runs(path):
    with pytest.raises(UnsupportedError, match="RUN-E006: node 'think'"):
        Runner(path, {"a": pytest.fail, "inner": chain("think")}).run(chain("a", "inner"), "r")
    assert not path.exists()


def test_a_second_runner_is_locked_out(path):
    runner = Runner(path, {"a": lambda _: runner.run(chain("a"), "r")}, failures=())
    with pytest.raises(LockedError):
        runner.run(chain("a"), "r")


def test_arrays_in_a_result_become_numbers(path):
    result = {
        "loss": jnp.float32(1),
        "n": np.int64(2),
        "ok": jnp.bool_(1),
        "row": jnp.ones(2, "bfloat16"),
    }
    tools = {"a": lambda _: Completed(result, output_tokens=jnp.int32(3)), "b": lambda _: jnp.nan}
    state = Runner(path, tools).run(chain("a", "b"), "r", {"x": np.float32(0.5)})
    assert (
        json.dumps(state.context)
        == '{"x": 0.5, "loss": 1.0, "n": 2, "ok": true, "row": [1.0, 1.0]}'
    )
    assert (state.spent["output_tokens"], "not JSON" in state.failed[1]) == (3, True)


def containers(value):
    if isinstance(value, dict | list):
        yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def test_no_part_of_any_state_can_be_changed(path, monkeypatch):
    states = []

    def watched(*arguments):
        state, commands = step(*arguments)
        states.extend([arguments[1], state])
        return state, commands

    monkeypatch.setattr("cmfjax.replay.drivers.runner.step", watched)
    for rng in map(random.Random, range(8, 22)):
        random_recording(path, rng, random_plan(rng, 5), 2, unusual=True, name=str(rng.random()))
    assert any(state.send_tasks for state in states) and any(state.asks for state in states)
    for part in containers(tuple(tuple(vars(state).values()) for state in states)):
        with pytest.raises(TypeError, match="cannot be changed"):
            part.clear()


def test_a_state_reads_as_plain_json_and_copies_to_it(path):
    def tool(context):
        context["x"]["y"].append(2)  # a tool gets its own copy
        return context

    state = Runner(path, {"a": tool}).run(chain("a"), "r", {"x": {"y": [1]}})
    plain = {"x": {"y": [1, 2]}}
    assert state.context == json.loads(json.dumps(state.context)) == state.context | {} == plain
    assert isinstance(state.context, dict) and state.context["x"]["y"] + [3] == [1, 2, 3]
    assert pickle.loads(pickle.dumps(state)) == state
    copy.deepcopy(state.context)["x"]["y"].append(3)
    for context in (state.context, State(**vars(state) | {"context": plain}).context):
        with pytest.raises(TypeError):
            context["x"] = 1
        with pytest.raises(TypeError):
            context["x"]["y"] += [3]
        assert context == plain
