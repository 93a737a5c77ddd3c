import json
from dataclasses import replace
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.errors import InputError
from cmfjax.training import restore_checkpoint
from tests.dueling.reference import close

pytest.importorskip("gymnax", reason="the example agent needs the `agent` extra")

from tools.examples.dueling_agent.__main__ import main
from tools.examples.dueling_agent.agent import Agent
from tools.examples.dueling_agent.config import Config
from tools.examples.dueling_agent.replay import Replay, Transition
from tools.examples.dueling_agent.run import train
from tools.examples.dueling_agent.task import Task

CONFIGS = Path(__file__).parents[2] / "configs"
KEY = jax.random.key(0)
# Pushing left under a pole that falls to the right: learning wants to change that.
UNWISE = Config(
    protected_states=[[0, 0, 0.05, 0.5]],
    protected_actions=[[0]],
    protect_weight=0,
    round_steps=100,
    replay_steps=1024,
    evaluation_episodes=16,
)


@pytest.fixture(scope="module")
def agent():
    return Agent(UNWISE)


@pytest.fixture(scope="module")
def start(agent):
    return agent.init(KEY)


@pytest.fixture(scope="module")
def free(agent, start):
    """The same start, under a guard whose baseline lacks the action and so does not hold it."""
    mirrored = jax.tree.map_with_path(
        lambda path, x: -x if "advantage" in jax.tree_util.keystr(path) else x,
        jax.device_get(start.learner.params),
    )
    learner = jax.jit(agent.guard.init)(mirrored)
    return start._replace(learner=replace(learner, current=start.learner.current))


def test_with_nothing_to_retain_the_agent_learns_and_changes_the_action(agent, free):
    state = free
    for _ in range(15):
        state, _ = agent.train_round(state)
    assert agent.protection.kept(free.learner.params)
    assert not agent.protection.kept(state.learner.params)
    random, learned = (agent.evaluate(KEY, state.learner.params, e).mean() for e in (1.0, 0.0))
    assert random < 40 and learned > 120


def test_the_guard_keeps_the_protected_action_and_says_why_it_halted(agent, tmp_path):
    result = train(agent, UNWISE, tmp_path / "run")["result"]
    assert result["protected_actions_kept"] and result["refusals"] > 0
    assert "retention" in result["halted"].lower()
    assert main(["plot", str(tmp_path / "run"), "--out", str(tmp_path / "curves.png")]) == 0
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_resumed_run_equals_a_straight_one(agent, free, tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "init", lambda key: free)
    train(agent, replace(UNWISE, rounds=1), tmp_path)
    train(agent, replace(UNWISE, rounds=2), tmp_path)
    straight, loss = agent.train_round(agent.train_round(free)[0])
    resumed = restore_checkpoint(tmp_path / "checkpoint-0002", free)
    assert resumed.key == straight.key
    chex.assert_trees_all_equal(resumed._replace(key=0), straight._replace(key=0))
    curve = json.loads((tmp_path / "run.json").read_text())["curve"]
    assert (len(curve), curve[-1]["loss"]) == (2, loss)
    with pytest.raises(InputError, match="holds a run with seed = 0, not 1"):
        train(agent, replace(UNWISE, seed=1), tmp_path)


def test_replay_windows_stay_in_order_and_inside_their_episode():
    @jax.jit
    def fill_and_sample(key):
        def add(time, replay):
            now = jnp.full(1, time, jnp.float32)
            step = Transition(now[None], 0, now, 0.5, time == 7, now[None] + 1)
            return replay.add(step)

        return jax.lax.fori_loop(0, 11, add, Replay.empty(6, 1, 1, 1)).sample(key, 64, 2)

    batch = jax.device_get(fill_and_sample(KEY))
    found = zip(
        batch.observation[:, 0], batch.reward, batch.discount, batch.reached[:, 0], strict=True
    )
    whole = {(time, time + (time + 1) / 2, 0.25, time + 2) for time in (5, 6, 8, 9)}
    assert set(found) == whole | {(7, 7, 0.5, 8)}


def test_each_joint_of_the_arm_is_a_branch():
    task = Task("Reacher-misc", levels=3)
    assert (task.branches, task.observation_size) == ((3, 3), 8)
    shapes = jax.eval_shape(lambda: task.reset(KEY, 2)[1])
    still = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    moved = jax.jit(task.step)(KEY, still, np.array([[0, 2], [1, 0]]))[1]
    close(moved.angle_vels / task.params.dt, [[-1, 1], [0, -1]])


@pytest.mark.parametrize("name", ["cartpole", "reacher", "protected"])
def test_the_shipped_files_load_as_editors_save_them(name, tmp_path):
    path = CONFIGS / f"dueling-{name}.toml"
    (tmp_path / "saved.toml").write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert Config.load(tmp_path / "saved.toml") == Config.load(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3", "did you mean 'rounds'"),
        ("batch = 0.5", "batch must be a whole number"),
        ("learning_rate = 0", "learning_rate must be above 0"),
        ("lowest_return = 100", "must be below highest_return"),
        ("environment = 'Cartpole'", "gymnax has no environment"),
        ("protected_states = [[0]]\nprotected_actions = [[0]]", "must have 4 numbers"),
        ("protected_states = [[0, 0, 0, 0]]\nprotected_actions = [[2]]", "from 0 to 1"),
        ("", "holds other files"),
    ],
)
def test_bad_settings_exit_2(text, message, tmp_path, capsys):
    (tmp_path / "agent.toml").write_text(text)
    assert main(["train", str(tmp_path / "agent.toml"), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["agent.toml"]
