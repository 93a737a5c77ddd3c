"""Runs every Python example of the manual of 0.2.0, on the tiny model."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cmfjax import devices, model, trace
from cmfjax.errors import UnsupportedError
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from cmfjax.training import strict
from tests.support import manuals, tiny


def of_pages(*pages):
    """Gives a test `examples`: those pages' Python blocks."""
    blocks = [block for page in pages for block in manuals.earlier()["examples"][page]["python"]]
    return pytest.mark.parametrize("examples", [blocks], ids=["0.2.0"])


def run(code, **names):
    exec(code, names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_example_is_left_out():
    counts = {
        page[:-3]: len(found.get("python", ()))
        for page, found in manuals.earlier()["examples"].items()
    }
    once = ["dueling", "formats", "gates", "guard", "lifecycle", "models", "traces", "views"]
    once += ["README", "ci", "tutorial"]  # test_tutorial.py runs the last two
    expected = dict.fromkeys(once, 1) | {"jax": 4, "kernels": 4, "replay": 3}
    assert {page: count for page, count in counts.items() if count} == expected


@of_pages("README.md")
def test_readme(examples, taught):
    Path("demo").mkdir()
    shutil.copy(taught.path, "demo/orders.cmf")
    names = run(*examples)
    assert (names["routed"].names[names["decided"].lane[0]], len(names["logits"])) == (
        "backbone",
        1,
    )


@of_pages("dueling.md")
def test_dueling(examples):
    names = run("\n".join(examples))
    params, features = names["params"], names["features"]
    actions = jax.eval_shape(names["act"], jax.random.key(0), params, features)
    batch = features, actions, 1.0, 0.99, features
    assert actions.shape == (8, 4)
    assert jax.eval_shape(names["loss"], params, params, *batch).shape == ()


@of_pages("formats.md", "models.md")
def test_formats_and_models(examples, genome):
    shutil.copy(genome, "smol.cmf")
    norm = run(examples[0])["norm"]
    np.testing.assert_array_equal(norm, tiny.random_tensors()["model.norm.weight"])
    assert 0 < len(run(examples[1])["reply"]) <= 16


@of_pages("gates.md")
def test_gates(examples, taught, capsys):
    shutil.copy(taught.path, "banking.cmf")
    run(*examples)
    assert capsys.readouterr().out.startswith("backbone ")


@of_pages("guard.md")
def test_guard(examples):
    given = {"held_out_inputs": jnp.eye(3), "held_out_labels": jnp.arange(3), "optax": optax}
    step = {"params": jnp.eye(3), "grads": jnp.ones((3, 3)), "loss": jnp.float32(1)}
    names = run(*examples, apply=lambda w, x: x @ w, **given, **step)
    np.testing.assert_allclose(names["state"].params, np.eye(3) - 1e-3, atol=1e-6)


@of_pages("jax.md")
def test_jax(examples, taught, genome, capsys):
    shutil.copy(taught.path, "banking.cmf")
    shutil.copy(genome, "base.cmf")
    names = run("\n".join(examples))
    refusal, verdict, lanes = capsys.readouterr().out.splitlines()
    assert f"# {refusal}" in examples[0]
    assert verdict.startswith("verified") and "backbone" in lanes
    assert jax.eval_shape(names["skill_loss"], names["params"], names["draft"]).shape == ()


@of_pages("kernels.md")
def test_kernels(examples, genome, monkeypatch):
    choosing, bfloat16, _, several_hosts = examples
    given = {"logits": jnp.zeros((2, 8)), "labels": jnp.arange(2)}
    if jax.default_backend() == "cpu":
        with pytest.raises(UnsupportedError, match="GPU"):
            run(choosing, **given)
    run(choosing.replace('"pallas"', '"xla"'), **given)

    shutil.copy(genome, "model.cmf")
    assert run(bfloat16)["model"].config != model.load(genome).config

    # One host here; tests/devices runs two.
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    shutil.copy(genome, "taught.cmf")
    names = run(several_hosts, jax=jax, devices=devices, Lanes=Lanes, rank=0, prompts=["hi"])
    assert [reply.decision.target for reply in names["replies"]] == ["backbone"]


@of_pages("kernels.md", "lifecycle.md")
def test_teaching_on_a_mesh_and_with_a_metric(examples, genome, lesson):
    *_, on_a_mesh, _, with_a_metric = examples
    report = run(on_a_mesh, config=tiny.teach_config(genome, lesson, "a.cmf"))["report"]
    assert report["status"] == "active"
    config = tiny.teach_config(genome, lesson, "b.cmf")
    quality = run(with_a_metric, teach=teach, config=config)["report"]["gates"]["quality"]
    assert quality["gate"] == {"metric": "custom:same_first_word", "pass": True}


@of_pages("replay.md")
def test_replay(examples):
    of_a_loop, of_a_plan, of_a_model = examples
    assert run(of_a_loop)["verdict"].status == "diverged"
    assert run(of_a_plan)["state"].status == run(of_a_model)["state"].status == "completed"


@of_pages("traces.md")
def test_traces(examples):
    [example] = examples
    run(example)
    run(example.replace("jnp.eye(4)", "3 * jnp.eye(4)").replace("my-trace", "tripled"))
    trace.write_tensor("ones.bin", 0, np.ones(8, np.float32))
    assert trace.diff("my-trace/layer-0/product.bin", "ones.bin")["equal"]
    assert trace.diff("my-trace", "tripled")["first_divergence"]["stage"] == "product"


@of_pages("views.md")
def test_views(examples, genome):
    loaded = model.load(genome)
    names = run(
        *examples,
        jax=jax,
        strict=strict,
        examples=[([10, 11], [12]), ([13], [14, 15])],
        anchors=[([16, 17], [18, 19]), ([25], [3, 4, 3])],
        optimizer=optax.sgd(1e-4),
        forward=jax.jit(lambda *args: model.forward(loaded.config, *args)),
        params=loaded.weights,
    )
    assert (names["verdict"].reason, names["state"].coordinates[0, 0]) == (0, 1)
