"""Runs every Python example in the manual, with the tiny model under the names that it uses."""

import json
import re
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
from tests.promises import interface
from tests.support import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def run(code, **names):
    exec(code, names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_example_is_left_out():
    counts = {page.stem: page.read_text("utf-8").count("```python") for page in PAGES}
    once = ["dueling", "formats", "gates", "guard", "lifecycle", "models", "traces", "views"]
    once += ["README", "ci", "tutorial"]  # test_tutorial.py runs the last two
    expected = dict.fromkeys(once, 1) | {"jax": 4, "kernels": 4, "replay": 3}
    assert {page: count for page, count in counts.items() if count} == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_flag_exists(page):
    known = json.loads(interface.RECORD.read_text())
    text = page.read_text("utf-8").replace("\\\n", " ")
    shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    for name, rest in re.findall(r"^(cmfjax (?:replay )?[a-z][\w-]*)([^#\n]*)", shell, re.M):
        flags = {argument.strip("*=") for argument in known[name]}
        assert {*re.findall(r" (--[\w-]+)", rest.replace("--no-", "--"))} <= flags, name


def test_the_reference_has_every_public_module():
    names = [name for name in json.loads(interface.RECORD.read_text()) if " " not in name]
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "api").iterdir())
    modules = tuple(f"{module}." for module in re.findall(r"^::: (.*)", pages, re.MULTILINE))
    left = [name for name in names if not name.startswith(modules)]
    assert left == ["cmfjax", "cmfjax.CmfjaxError", "cmfjax.cli.main"]


def test_readme(taught):
    Path("demo").mkdir()
    shutil.copy(taught.path, "demo/orders.cmf")
    names = run(*examples("../README.md"))
    assert (names["routed"].names[names["decided"].lane[0]], len(names["logits"])) == (
        "backbone",
        1,
    )


def test_dueling():
    names = run(*examples("dueling.md"))
    params, features = names["params"], names["features"]
    actions = jax.eval_shape(names["act"], jax.random.key(0), params, features)
    batch = features, actions, 1.0, 0.99, features
    assert actions.shape == (8, 4)
    assert jax.eval_shape(names["loss"], params, params, *batch).shape == ()


def test_formats_and_models(genome):
    shutil.copy(genome, "smol.cmf")
    norm = run(*examples("formats.md"))["norm"]
    np.testing.assert_array_equal(norm, tiny.random_tensors()["model.norm.weight"])
    assert 0 < len(run(*examples("models.md"))["reply"]) <= 16


def test_gates(taught, capsys):
    shutil.copy(taught.path, "banking.cmf")
    run(*examples("gates.md"))
    assert capsys.readouterr().out.startswith("backbone ")


def test_guard():
    given = {"held_out_inputs": jnp.eye(3), "held_out_labels": jnp.arange(3), "optax": optax}
    step = {"params": jnp.eye(3), "grads": jnp.ones((3, 3)), "loss": jnp.float32(1)}
    names = run(*examples("guard.md"), apply=lambda w, x: x @ w, **given, **step)
    np.testing.assert_allclose(names["state"].params, np.eye(3) - 1e-3, atol=1e-6)


def test_jax(taught, genome, capsys):
    shutil.copy(taught.path, "banking.cmf")
    shutil.copy(genome, "base.cmf")
    names = run("\n".join(examples("jax.md")))
    refusal, verdict, lanes = capsys.readouterr().out.splitlines()
    assert f"# {refusal}" in examples("jax.md")[0]
    assert verdict.startswith("verified") and "backbone" in lanes
    assert jax.eval_shape(names["skill_loss"], names["params"], names["draft"]).shape == ()


def test_kernels(genome, monkeypatch):
    choosing, bfloat16, _, several_hosts = examples("kernels.md")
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


def test_teaching_on_a_mesh_and_with_a_metric(genome, lesson):
    on_a_mesh, [with_a_metric] = examples("kernels.md")[2], examples("lifecycle.md")
    report = run(on_a_mesh, config=tiny.teach_config(genome, lesson, "a.cmf"))["report"]
    assert report["status"] == "active"
    config = tiny.teach_config(genome, lesson, "b.cmf")
    quality = run(with_a_metric, teach=teach, config=config)["report"]["gates"]["quality"]
    assert quality["gate"] == {"metric": "custom:same_first_word", "pass": True}


def test_replay():
    of_a_loop, of_a_plan, of_a_model = examples("replay.md")
    assert run(of_a_loop)["verdict"].status == "diverged"
    assert run(of_a_plan)["state"].status == run(of_a_model)["state"].status == "completed"


def test_traces():
    [example] = examples("traces.md")
    run(example)
    run(example.replace("jnp.eye(4)", "3 * jnp.eye(4)").replace("my-trace", "tripled"))
    trace.write_tensor("ones.bin", 0, np.ones(8, np.float32))
    assert trace.diff("my-trace/layer-0/product.bin", "ones.bin")["equal"]
    assert trace.diff("my-trace", "tripled")["first_divergence"]["stage"] == "product"


def test_views(genome):
    loaded = model.load(genome)
    names = run(
        *examples("views.md"),
        jax=jax,
        strict=strict,
        examples=[([10, 11], [12]), ([13], [14, 15])],
        anchors=[([16, 17], [18, 19]), ([25], [3, 4, 3])],
        optimizer=optax.sgd(1e-4),
        forward=jax.jit(lambda *args: model.forward(loaded.config, *args)),
        params=loaded.weights,
    )
    assert (names["verdict"].reason, names["state"].coordinates[0, 0]) == (0, 1)
