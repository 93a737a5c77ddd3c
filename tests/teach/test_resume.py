import json
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from cmfjax import cmf
from cmfjax.skills.tuning import training
from cmfjax.teach import teach
from tests.support import stages, tiny


@dataclass
class Interrupted:
    out: Path
    report: dict
    calls: Counter
    trained_steps: list

    @property
    def work(self):
        return self.out.with_name(self.out.name + ".work")


@pytest.fixture(scope="module")
def interrupted(genome, lesson, tmp_path_factory):
    """A run stopped in mid-training, and again after each stage's work but before its record."""
    out, calls, steps = tmp_path_factory.mktemp("resumed") / "parcels.cmf", Counter(), []

    def stop_once_after(name):
        def wrapped(stage, done):
            result = stage(done)
            calls[name] += 1
            if calls[name] == 1:
                raise KeyboardInterrupt
            return result

        return wrapped

    def progress(task, done, total):
        if task == "Training":
            steps.append(done)
            if steps == [*range(4, 33, 4)]:
                raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "CHECKPOINT_EVERY", 28)
        stages.intercept(patch, **{name: stop_once_after(name) for name in stages.TRAINING})
        config = tiny.teach_config(genome, lesson, out)
        for _ in range(len(stages.TRAINING) + 1):
            with pytest.raises(KeyboardInterrupt):
                teach(config, keep_work=True, progress=progress)
            assert [path.name for path in out.parent.iterdir()] == ["parcels.cmf.work"]
        return Interrupted(out, teach(config, keep_work=True, progress=progress), calls, steps)


def test_a_run_stopped_at_every_stage_gives_the_same_tensors(interrupted, taught):
    assert interrupted.calls == dict.fromkeys(stages.TRAINING, 2)
    assert interrupted.trained_steps == [*range(4, 33, 4), *range(32, 61, 4), 60]
    resumed, straight = cmf.open(interrupted.out), cmf.open(taught.path)
    assert list(resumed.tensors) == list(straight.tensors)
    for name in straight.tensors:
        assert resumed.dequantize(name).tobytes() == straight.dequantize(name).tobytes()
    assert resumed.header["router"] == straight.header["router"]
    assert interrupted.report["status"] == "active"
    assert interrupted.report["training"] == taught.report["training"]
    assert list(interrupted.report["seconds"]) == list(stages.TRAINING)


def test_the_journal_and_the_training_replay(interrupted, cli):
    assert cli("replay", "verify", interrupted.work / "journal.sqlite").code == 0
    for start in (0, 56):
        outcome = cli("replay", "training", interrupted.work, "--from-step", start, "--json")
        assert (outcome.code, outcome.json["status"], outcome.json["step"]) == (0, "verified", 60)
    assert "[0, 28, 56]" in cli("replay", "training", interrupted.work, "--from-step", 5).err


def test_a_changed_training_step_is_named_with_its_leaf(interrupted, cli, monkeypatch):
    def faulty(lesson, guard, state, step=training.train_step):
        state, log = step(lesson, guard, state)
        return (replace(state, scale=state.scale * 0.5) if state.step == 31 else state), log

    monkeypatch.setattr(training, "train_step", faulty)
    outcome = cli("replay", "training", interrupted.work, "--from-step", 28, "--json")
    assert outcome.code == 1
    assert outcome.json == {"status": "diverged", "step": 31, "leaves": ["scale"], "leaf": "scale"}


def test_replay_refuses_a_folder_that_changed_or_is_not_one(interrupted, cli, tmp_path):
    copy = shutil.copytree(interrupted.work, tmp_path.with_name(tmp_path.name + "-copy") / "work")
    (copy / "task.json").write_text("[]")
    assert "task.json has changed" in cli("replay", "training", copy).err
    assert "--keep-work" in cli("replay", "training", tmp_path).err


def test_changed_examples_start_the_plan_again(genome, lesson, tmp_path, monkeypatch):
    converted, examples = [], Path(shutil.copy(lesson["examples"], tmp_path))
    stages.intercept(
        monkeypatch, convert=lambda *_: converted.append(attempt), replies=stages.interrupt
    )
    for attempt in range(3):
        if attempt == 2:
            with examples.open("a") as stream:
                stream.write("\n" + json.dumps({"prompt": "PARCEL >> UP", "response": "u"}))
        with pytest.raises(KeyboardInterrupt):
            teach(tiny.teach_config(genome, lesson, tmp_path / "p.cmf", examples=examples))
    assert converted == [0, 2]
