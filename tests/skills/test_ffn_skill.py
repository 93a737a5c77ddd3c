from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from cmfjax.engine.generation import greedy_logits
from cmfjax.engine.scoring import score_replies
from cmfjax.model import convert, generate, load
from cmfjax.model.packing import Example, pack
from cmfjax.skills.ffn.record import append_ffn_skill, as_loaded, initial_params, overlay
from cmfjax.skills.tuning import training
from cmfjax.skills.tuning.step import train_step
from cmfjax.skills.tuning.training import Recipe, prepare, train_skill
from cmfjax.training import Bounds
from tests.support import reference, tiny

RECIPE = Recipe(range(1, 3), 3, 1e-2, 4, 2, 0.1, Bounds(-1, 100), 4, 0)


def lesson_for(model, response="ok"):
    frame = model.frame
    task = [
        Example(frame.encode_prompt(f"say {n}"), frame.encode_reply(response)) for n in range(8)
    ]
    prompts = [frame.encode_prompt(text) for text in ("hi", "why", "who", "how")]
    general = [Example(*pair) for pair in zip(prompts, generate(model, prompts, 4), strict=True)]
    return task, general[:2], general[2:]


def logit_bytes(model):
    return next(greedy_logits(model, [model.frame.encode_prompt("Who wrote Hamlet?")], 2))[
        1
    ].tobytes()


@pytest.mark.parametrize("family", [None, "qwen2-moe", "qwen3-moe"])
def test_training_every_tensor_of_a_skill_leaves_the_backbone_bit_identical(
    request, checkpoint, tmp_path, family
):
    path = tmp_path / "m.cmf"
    convert(
        request.getfixturevalue("shared") / "hf" / family if family else checkpoint, path, "f32"
    )
    model = load(path)
    before, recipe = logit_bytes(model), replace(RECIPE, layers=range(1, model.config.layers))
    params = train_skill(model, *lesson_for(model), recipe).params
    start = as_loaded(initial_params(model.config, model.weights, recipe.layers))
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: bool((a != b).any()), params, start)))
    append_ffn_skill(path, "ok", params, model.frame.contract, {})
    assert logit_bytes(model) == logit_bytes(load(path)) == before
    trained = replace(model, weights=overlay(model.weights, params))
    assert logit_bytes(load(path, "ok")) == logit_bytes(trained) != before


def test_the_closing_token_is_learned_though_it_is_also_the_pad_token(genome):
    assert tiny.CONFIG["pad_token_id"] == tiny.CONFIG["eos_token_id"]
    model = load(genome)
    task, general, anchors = lesson_for(model)
    assert (pack(task, 128).labels == tiny.CONFIG["eos_token_id"]).sum() == len(task)
    params = train_skill(model, task, general, anchors, replace(RECIPE, steps=40)).params
    skill = replace(model, weights=overlay(model.weights, params))
    assert generate(skill, [task[0].prompt], 20) == [task[0].reply]


def test_packed_losses_match_float64_one_example_at_a_time(genome):
    model = load(genome)
    task, general, anchors = lesson_for(model, "yes, it is")
    expected = []
    for example in task:
        logits = reference.logits(tiny.random_tensors(), example.inputs)[-len(example.reply) :]
        expected.append(-log_softmax(logits, 1)[np.arange(len(logits)), example.reply].mean())
    np.testing.assert_allclose(score_replies(model, task).loss, expected, atol=1e-4)
    lesson, guard = prepare(model, task, general, anchors, replace(RECIPE, batch_size=8))
    state = guard.init(initial_params(model.config, model.weights, RECIPE.layers))
    _, log = train_step(lesson, guard, state)
    assert log.task_loss == pytest.approx(np.mean(expected), abs=1e-4)
    assert log.retention_loss == pytest.approx(0, abs=1e-5)


def test_a_retention_term_without_weight_is_not_computed(genome):
    model = load(genome)
    log = train_skill(model, *lesson_for(model), replace(RECIPE, retention_weight=0)).log
    assert log["failure"] is None
    assert np.isfinite(log["curves"]["task_loss"]).all()
    assert np.isnan(log["curves"]["retention_loss"]).all()


def test_long_examples_do_not_lengthen_the_general_rows(genome):
    model = load(genome)
    task, general, anchors = lesson_for(model)
    lesson, _ = prepare(model, [*task, Example([5] * 150, [6])], general, anchors, RECIPE)
    assert [rows.inputs.positions.shape[1] for rows in (lesson.task, lesson.general)] == [160, 128]


def test_steps_compile_once_and_never_touch_the_host(genome):
    model = load(genome)
    lesson, guard = prepare(model, *lesson_for(model), replace(RECIPE, steps=9))
    state = guard.init(initial_params(model.config, model.weights, RECIPE.layers))
    state, _ = train_step(lesson, guard, state)
    compiled = train_step._cache_size()
    with jax.transfer_guard("disallow"):
        for _ in range(8):
            state, log = train_step(lesson, guard, state)
    assert train_step._cache_size() == compiled
    assert log.guard.checked


def test_an_interrupted_run_resumes_to_the_same_weights(genome, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_EVERY", 4)
    model, recipe, reported = load(genome), replace(RECIPE, steps=12), []

    def interrupt(task, done, total):
        if task == "Training":
            reported.append(done)
            if done == 8:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_skill(model, *lesson_for(model), recipe, tmp_path, interrupt)
    resumed = train_skill(model, *lesson_for(model), recipe, tmp_path, interrupt)
    straight = train_skill(model, *lesson_for(model), recipe)
    assert reported == [4, 8, 12]
    np.testing.assert_equal(resumed.log, straight.log)
    jax.tree.map(np.testing.assert_array_equal, resumed.params, straight.params)
