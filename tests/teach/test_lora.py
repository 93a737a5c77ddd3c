"""LoRA skills that cmfjax trains itself, and how a method and a length are chosen."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.data import Row
from cmfjax.errors import InputError
from cmfjax.model import convert, export, forward, load
from cmfjax.model.packing import Example
from cmfjax.routing import Lanes
from cmfjax.skills.tuning import training
from cmfjax.skills.tuning.calibration import Point, has_stalled
from cmfjax.skills.tuning.forms import LoraForm
from cmfjax.skills.tuning.training import Recipe, train_skill
from cmfjax.teach import TeachConfig, replay_training, teach
from cmfjax.teach.methods.choice import choose_method, unused_settings
from cmfjax.training import Bounds
from tests.support import tiny

TOKENS = np.arange(3, 15)[None]
RECIPE = Recipe(range(3), 12, 5e-2, 4, 1, 0, Bounds(-1, 100), 2, 0, rank=2, score_every=2)
TASK = [Example([3, 4, n], [7, 2]) for n in range(10, 14)]
OTHERS = [Example([9, n], [5, 6]) for n in range(20, 22)]


def logits(model):
    return np.asarray(forward(model.config, model.weights, TOKENS))


def test_a_lora_skill_is_taught_replayed_and_merged(genome, lesson, tmp_path):
    config = tiny.teach_config(genome, lesson, tmp_path / "p.cmf", method="lora", rank=4)
    report = teach(config, keep_work=True)
    record = cmf.open(config.out).skill("parcels")
    assert (record["kind"], record["status"], len(record["lora"]["modules"])) == (
        "lora",
        "active",
        21,
    )
    assert [point["step"] for point in report["training"]["calibration"]] == [32, 60]
    assert Lanes(config.out).run([tiny.parcel(503)], 6)[0].text == "s"
    assert replay_training(tmp_path / "p.cmf.work").status == "verified"
    export(config.out, tmp_path / "merged", "parcels", general=["hi"])
    convert(tmp_path / "merged", tmp_path / "merged.cmf")
    merged, skill = logits(load(tmp_path / "merged.cmf")), logits(load(config.out, "parcels"))
    np.testing.assert_allclose(merged, skill, atol=1e-3)
    assert np.abs(merged - logits(load(genome))).max() > 1


def test_the_usual_rate_falls_with_the_size_of_the_weights(lesson, tmp_path):
    tensors = tiny.random_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][:] = 0.025
    folder = tiny.write_checkpoint(tmp_path / "m", tensors=tensors)
    settings = {"method": "lora", "steps": 2, "learning_rate": None, "retention_weight": 0}
    report = teach(tiny.teach_config(folder, lesson, tmp_path / "p.cmf", **settings))
    origin = cmf.open(report["out"]).skill("parcels")["origin"]
    assert origin["learning_rate"] == pytest.approx(2e-3 / 5)


@pytest.mark.parametrize("family", [None, "qwen2-moe", "qwen3-moe"])
def test_stored_factors_give_the_trained_bits(request, checkpoint, tmp_path, family):
    path, method = tmp_path / "m.cmf", LoraForm(2)
    convert(
        request.getfixturevalue("shared") / "hf" / family if family else checkpoint, path, "f32"
    )
    model = load(path)
    start = method.initial(model.config, model.weights, range(model.config.layers), 0)
    params = jax.tree.map(lambda leaf: leaf + 0.01, start)
    method.append(path, "mine", params, model.frame.contract, {})
    trained = logits(replace(model, weights=method.overlay(model.weights, params)))
    assert logits(load(path, "mine")).tobytes() == trained.tobytes() != logits(model).tobytes()


def test_the_best_state_is_kept_through_a_resume(genome, tmp_path, monkeypatch):
    """The calibration rows contradict the task, so training soon makes them worse."""
    monkeypatch.setattr(training, "CHECKPOINT_EVERY", 4)
    model, contrary = load(genome), [Example(example.prompt, [8, 9]) for example in TASK]

    def run(recipe, *more, **options):
        return train_skill(
            model, TASK, OTHERS, OTHERS, recipe, *more, calibration=contrary, **options
        )

    def interrupt(task, done, total):
        if (task, done) == ("Training", 10):
            assert "calibration score 0.000" in task.detail
            raise KeyboardInterrupt

    straight = run(RECIPE)
    losses = [point["loss"] for point in straight.log["calibration"]]
    assert straight.log["kept_step"] == 2 + 2 * np.argmin(losses) < 8
    with pytest.raises(KeyboardInterrupt):
        run(RECIPE, tmp_path, interrupt)
    stalled, hurried = run(replace(RECIPE, stop_early=True)), run(RECIPE, max_seconds=0)
    for other in (run(RECIPE, tmp_path), stalled):
        jax.tree.map(np.testing.assert_array_equal, other.params, straight.params)
    assert (stalled.log["steps"] < 12, "no longer" in stalled.log["stopped"]) == (True, True)
    assert (hurried.log["steps"], hurried.log["stopped"]) == (2, "the time was spent")


@pytest.mark.parametrize(
    ("scores", "losses", "stalled"),
    [
        ([0.5, 0.4], [1, 2], False),
        ([0.5, 0.4, 0.5], [1, 1, 1], True),
        ([0.5, 0.4, 0.6], [1, 1, 1], False),
        ([0, 0, 0], [3, 2, 1], False),
        ([1, 1, 1], [3, 2, 1], True),
    ],
)
def test_when_training_has_stalled(scores, losses, stalled):
    assert has_stalled([*map(Point, range(3), scores, losses)], by_loss=False) == stalled


LABELS, SPANS = ["a", "b"] * 800, [f"place={n}" for n in range(800)]


def asking(**settings):
    return TeachConfig(model="m", id="a", examples="e", out="o", **settings)


def choose(responses, **settings):
    return choose_method(asking(**settings), [Row(str(n), t) for n, t in enumerate(responses)])


def test_the_depth_and_length_follow_the_data(genome):
    def recipe(responses, **settings):
        task = [Example([1] * 50, [2] * 6)] * len(responses)
        return choose(responses, **settings)[0].recipe(task, cmf.open(genome).header)

    shallow, deep, lora = recipe(LABELS, method="ffn"), recipe(SPANS, method="ffn"), recipe(SPANS)
    assert (shallow.rank, shallow.layers, shallow.steps) == (None, range(2, 3), 100)
    assert (deep.rank, deep.layers, deep.steps) == (None, range(1, 3), 125)
    assert (lora.rank, lora.layers, lora.learning_rate) == (16, range(3), 2e-3)
    assert (deep.retention_weight, deep.bounds.drift) == (0, 60)
    assert recipe(SPANS, retention_weight=3).bounds.drift == 15
    given = recipe(SPANS, learning_rate=9e-4, batch_size=16, epochs=2)
    assert (given.learning_rate, given.steps) == (9e-4, 100)


@pytest.mark.parametrize(
    ("responses", "settings", "name", "why"),
    [
        (LABELS, {}, "labels", "form a closed set."),
        (LABELS, {"max_minutes": 5}, "labels", "form a closed set."),
        (LABELS, {"steps": 5}, "lora", "but steps was given"),
        (SPANS, {}, "lora", "must be written"),
    ],
)
def test_with_no_method_the_data_chooses(responses, settings, name, why):
    method, said = choose(responses, **settings)
    assert method.name == name and why in said


def test_a_setting_of_another_method_is_refused_or_named():
    with pytest.raises(InputError, match=r"ffn takes no rank; .* --method lora"):
        choose(SPANS, method="ffn", rank=4)
    with pytest.raises(InputError, match=r"lora takes no min_precision; .* --method labels"):
        choose(SPANS, min_precision=0.9)
    assert unused_settings(asking(learning_rate=0.1, seed=3), "labels") == ["learning_rate"]
