"""Training in a loop of one's own, and storing the result."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from cmfjax import cmf, model
from cmfjax.data import Row
from cmfjax.errors import InputError
from cmfjax.routing import Lanes
from cmfjax.skills import Draft
from tests.support import tiny
from tools.examples import own_skill

ROWS = [Row(tiny.parcel(503), "s"), Row("Hi", "n")]


def nudged(tree):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: np.float32(np.asarray(x) + rng.normal(0, 0.02, x.shape)), tree)


def logits(loaded, tokens):
    return model.forward(loaded.config, loaded.weights, tokens)


def test_the_example_goes_from_an_optax_loop_to_an_active_skill(genome, lesson, tmp_path):
    names = ("examples", "gate_examples", "general", "general_gate")
    own_skill.main(genome, tmp_path / "mine.cmf", *(lesson[name] for name in names))
    own, other = Lanes(tmp_path / "mine.cmf").run([ROWS[0].prompt, "Who wrote Hamlet?"], 4)
    assert (own.decision.target, own.text, other.decision.target) == ("mine", "s", "backbone")


@pytest.mark.parametrize("method", ["lora", "ffn"])
def test_what_is_appended_is_what_was_trained(genome_copy, method):
    draft = Draft.of(genome_copy, ROWS, method, layers=1, rank=2)
    tokens, labels = draft.encode(ROWS)
    assert [draft.backbone.frame.decode(row[row >= 0].tolist()) for row in labels] == ["s", "n"]
    params = nudged(draft.init())
    with pytest.raises(InputError, match="NaN"):
        draft.append("mine", jax.tree.map(lambda x: x * np.nan, params))
    with pytest.raises(InputError, match="shape that init gives"):
        draft.append("mine", jax.tree.map(np.transpose, params))
    draft.append("mine", params)
    assert cmf.open(genome_copy).skill("mine")["status"] == "quarantine"
    trained = logits(draft.apply(params), tokens)
    np.testing.assert_allclose(logits(model.load(genome_copy, "mine"), tokens), trained, atol=1e-4)
    assert abs(trained - logits(draft.backbone, tokens)).max() > 0.01


def check_round_trip(source, out):
    tuned = nudged(model.load(source))
    model.save(tuned, out, like=source)
    saved = model.load(out)
    assert jax.tree.structure(saved.weights) == jax.tree.structure(tuned.weights)
    for found, wanted in zip(*map(jax.tree.leaves, (saved, tuned)), strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert saved.frame.encode_prompt("Hi") == tuned.frame.encode_prompt("Hi")


def test_a_tuned_model_is_saved_exactly(genome, tmp_path):
    check_round_trip(genome, tmp_path / "tuned.cmf")
    loaded = model.load(genome)
    broken = replace(loaded, weights=replace(loaded.weights, final_norm=np.full(64, np.nan)))
    with pytest.raises(InputError, match=r"model\.norm\.weight holds NaN"):
        model.save(broken, tmp_path / "broken.cmf", like=genome)
    with pytest.raises(InputError, match="came from"):
        model.save(loaded, genome, like=genome, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["tuned.cmf"]


def test_every_family_is_saved_exactly(shared, tmp_path):
    folders = sorted(path.parent for path in (shared / "hf").glob("*/model.safetensors"))
    assert len(folders) >= 9
    for folder in folders:
        model.convert(folder, tmp_path / f"{folder.name}.cmf", "f32")
        check_round_trip(tmp_path / f"{folder.name}.cmf", tmp_path / f"{folder.name}-tuned.cmf")
