import shutil

import numpy as np
import pytest

from cmfjax import cmf, trace
from cmfjax.data import read_examples, read_prompts
from cmfjax.data.builtin import general_prompts
from cmfjax.gates.fingerprint import backbone_digest
from cmfjax.model import forward, load
from cmfjax.routing import Lanes
from cmfjax.skills.experts.growth import GrowthRecipe, grow
from tests.support import resonance, tiny
from tests.support.resonance import BANK, EXPERTS, LAYER


@pytest.fixture(scope="module")
def grown(genome, lesson, tmp_path_factory):
    held_out = {row.prompt for row in read_prompts(lesson["general_gate"])}
    texts = [r.prompt for r in general_prompts() if r.lang == "en" and r.prompt not in held_out]
    base = tmp_path_factory.mktemp("growth") / "base.cmf"
    resonance.write_trained_model(genome, base, texts)
    path = shutil.copy(base, base.with_name("grown.cmf"))
    recipe = GrowthRecipe(experts=2, steps=60, learning_rate=1e-2)
    return (
        base,
        path,
        grow(
            path,
            "parcels",
            read_examples(lesson["examples"]),
            read_prompts(lesson["general"]),
            recipe,
        ),
    )


def test_the_trunk_has_learnt_its_language_and_uses_every_expert(grown, lesson):
    model = load(grown[0])
    unseen = [row.prompt for row in read_prompts(lesson["general_gate"])]
    rows = resonance.token_rows(model.frame, unseen)[:32]
    with trace.capture(["moe_router_indices"], [LAYER]) as captured:
        loss = resonance.language_loss(model.weights, model.config, rows)
    assert loss < 0.7 * np.log(tiny.VOCAB)
    [chosen] = captured.values.values()
    assert np.bincount(chosen.ravel().astype(int), minlength=EXPERTS).min() > 0.03 * chosen.size


def test_new_experts_learn_the_corpus_and_stay_off_general_tokens(grown):
    report = grown[2]
    assert report["loss_last"] < 0.7 * report["loss_first"]
    assert (
        report["layers"]["2"]["general_share"]
        <= 0.005
        < 0.2
        < report["layers"]["2"]["corpus_share"]
    )


def test_the_grown_model_answers_unseen_examples(grown, lesson):
    rows = read_examples(lesson["gate_examples"])[:20]
    replies = Lanes(grown[1], growth="all").run([row.prompt for row in rows], 3)
    assert sum(reply.text == row.response for reply, row in zip(replies, rows, strict=True)) >= 18


@pytest.mark.parametrize(("growth", "mounted"), [("active", 0), ("all", 2)])
def test_routing_with_shells_matches_float64(grown, growth, mounted):
    model = load(grown[1], growth=growth)
    with trace.capture(["ffn_norm", "moe_router_indices", "moe_ffn_out"], [LAYER]) as captured:
        forward(
            model.config,
            model.weights,
            np.array([model.frame.encode_prompt(tiny.parcel(502))]),
        )
    x, chosen, output = (values[0] for values in captured.values.values())
    experts = [f"{BANK}.{e}" for e in range(EXPERTS)] + [
        f"skill.parcels.{BANK}.{EXPERTS + n}" for n in range(mounted)
    ]
    winners, expected = resonance.mixture(cmf.open(grown[1]), experts, x.astype(np.float64))
    np.testing.assert_array_equal(chosen[:, 0], winners)
    np.testing.assert_allclose(output, expected, atol=1e-3)
    assert (winners >= EXPERTS).any() == bool(mounted)


def test_g2_passes_only_on_the_prompts_that_no_grown_expert_touched(grown, lesson, tmp_path, cli):
    base, path = grown[0], shutil.copy(grown[1], tmp_path)
    rows = (
        tiny.read_jsonl(lesson["gate_examples"])[:4] + tiny.read_jsonl(lesson["general_gate"])[:28]
    )
    prompts = ["--prompts-jsonl", tiny.write_jsonl(tmp_path / "p.jsonl", rows)]
    evaluate = ["growth-eval", path, *prompts, "--max-tokens", 3, "--json"]
    assert cli(*evaluate).code == 1
    on, off = cli(
        *evaluate, "--growth", "all", "--shell", "both", "--indices-out", tmp_path / "quiet"
    ).json["modes"]
    assert min(on["no_hit_indices"]) >= 4
    assert on["hits"] == on["per_record"]["parcels"] <= off["hits"]
    assert on["hit_divergence"]["replies_changed"] >= 4

    for name, model in (("a", base), ("b", path)):
        cli(
            "dump-logits",
            model,
            *prompts,
            "--tokens",
            3,
            "--growth",
            "all",
            "--out",
            tmp_path / name,
        )
    assert cli("logits-compare", tmp_path / "a", tmp_path / "b").code == 1
    (tmp_path / "g2").write_text(
        cli(
            "logits-compare", tmp_path / "a", tmp_path / "b", "--only-indices", tmp_path / "quiet"
        ).out
    )
    (tmp_path / "g1").write_text(cli("genome-verify", base, path).out)
    assert (
        cli(
            "skill-gate",
            path,
            "--id",
            "parcels",
            "--status",
            "active",
            "--gate",
            tmp_path / "g1",
            "--gate",
            tmp_path / "g2",
        ).code
        == 0
    )
    assert cli(*evaluate).json["modes"][0]["hits"] == on["hits"]
    audited = cli("audit", path, "--base", base, "--general", prompts[1], "--max-tokens", 3)
    assert audited.code == 0
    assert f"{on['hits']} more touched a grown expert" in audited.out


def test_what_is_cached_for_the_trunk_does_not_serve_the_grown_model(grown):
    base, path = map(cmf.open, grown[:2])
    assert base.trunk_sha256 == path.trunk_sha256
    assert backbone_digest(base) != backbone_digest(path)


def test_a_dense_model_cannot_grow(genome_copy, lesson, cli):
    outcome = cli(
        "grow",
        genome_copy,
        "--id",
        "x",
        "--corpus",
        lesson["examples"],
        "--general",
        lesson["general"],
    )
    assert outcome.code == 2
    assert "resonance-routed" in outcome.err
