"""Label skills, from the head's arithmetic to a taught file."""

import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from cmfjax import cmf
from cmfjax._numeric.stats import lower95
from cmfjax.data import Row
from cmfjax.data.variants import Variant
from cmfjax.errors import FormatError, InputError, UnsupportedError
from cmfjax.gates import audit
from cmfjax.routing import LabelHead, Lanes, classify
from cmfjax.routing.fitting import states as state_cache
from cmfjax.routing.labels.spelling import spelling_features
from cmfjax.skills.labels.discriminants import Spread
from cmfjax.skills.labels.fitting import fit_head
from cmfjax.teach import teach
from tests.support import tiny

PARCEL = tiny.parcel(503)


def blobs(count, seed, noise=1.5):
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    states = (3 * np.eye(3, 12)[labels] + noise * rng.normal(size=(count, 12))).astype(np.float32)
    return [Row(f"{rng.random()}", "abc"[label]) for label in labels], states, labels


@pytest.mark.parametrize("count", [9, 300])
def test_the_state_half_is_shrunk_discriminant_analysis_in_float64(count):
    _, states, labels = blobs(count, 0)
    x = (states - states.mean(0, np.float64)) / states.std(0, np.float64)
    means = np.stack([x[labels == k].mean(0) for k in range(3)])
    spread = Spread.of(states, labels, 3)
    weights = np.linalg.solve(
        0.7 * np.cov((x - means[labels]).T, bias=True) + 0.3 * np.eye(12), means.T
    )
    wanted = softmax(x @ weights - (means.T * weights).sum(0) / 2, 1)
    mix = np.float32([1 / (0.7 * spread.rest + 0.3), 0, 0])
    rest = {"rarity": np.ones(4), "lexicon": np.ones((4, 3)), "allowance": np.zeros(12)}
    head = LabelHead(**spread.whitening(0.3), mix=mix, **rest)
    np.testing.assert_allclose(classify(head, states, np.ones((count, 4)))[0], wanted, atol=1e-3)


def test_confidence_is_calibrated_and_min_precision_holds_on_new_data():
    rows, states, _ = blobs(600, 1)
    fitted = fit_head(rows, states, 300, min_precision=0.93)
    _, fresh, labels = blobs(3000, 2)
    shares = np.asarray(
        classify(LabelHead(**fitted.tensors), fresh, np.zeros((3000, 1 << 14), np.float32))[0]
    )
    right, answered = shares.argmax(1) == labels, shares.max(1) >= fitted.settings["min_confidence"]
    assert shares.max(1).mean() == pytest.approx(right.mean(), abs=0.03)
    assert right.mean() < 0.93 < lower95(right[answered].sum(), answered.sum())
    with pytest.raises(InputError, match="precision of at most"):
        fit_head(rows, states, 300, min_precision=0.999)


@pytest.mark.parametrize("share", [0, 0.08])
def test_the_head_declines_the_share_that_it_is_asked_to(share):
    rows, states, _ = blobs(600, 1)
    fitted = fit_head(rows, states, 300, decline_share=share)
    assert fitted.measured["coverage"] == pytest.approx(1 - share, abs=0.005)


def test_a_way_of_typing_that_lowers_similarity_is_allowed_for_and_sets_no_figure():
    def shouted(states):
        return states + np.float32(6) * np.eye(12, dtype=np.float32)[11]

    rows, states, _ = blobs(600, 1, noise=0.7)
    variants = [Variant(row, "capitals", row.prompt + "!") for row in rows[:150]]
    widened = fit_head(rows, np.vstack([states, shouted(states[:150])]), 400, variants=variants)
    fresh = blobs(600, 2, noise=0.7)[1]
    assert widened.measured["accuracy"]["n"] == 600
    assert _answered(fit_head(rows, states, 400), shouted(fresh)) < 0.7
    assert _answered(widened, shouted(fresh)) > 0.85
    assert _answered(widened, fresh - 3 * np.eye(3, 12, dtype=np.float32)[np.arange(600) % 3]) < 0.3


def _answered(fitted, states):
    blank = np.zeros((len(states), 1 << 14), np.float32)
    similarity = classify(LabelHead(**fitted.tensors), states, blank)[1]
    return float((similarity >= fitted.settings["min_similarity"]).mean())


def test_near_misses_turn_their_topic_away_and_cost_no_recall():
    def neighbours(count, seed):
        return blobs(count, seed, noise=0.7)[1] + np.float32(2.5) * np.eye(12, dtype=np.float32)[7]

    def fitted(seed, near_misses=None):
        rows, states, _ = blobs(600, seed, noise=0.7)
        return fit_head(rows, states, 400, near_misses=near_misses, decline_share=0.05)

    warned = [fitted(seed, neighbours(90, 3)) for seed in range(1, 5)]
    near, own = neighbours(600, 4), blobs(1500, 12, noise=0.7)[1]
    assert _answered(warned[0], near) < _answered(fitted(1), near) - 0.25
    # A threshold is a quantile of 600 rows, so one fit alone is off by about 0.01.
    assert np.mean([_answered(head, own) for head in warned]) == pytest.approx(0.955, abs=0.015)


def test_similarity_gains_the_nearest_examples_and_loses_the_nearest_near_misses():
    rows, states, _ = blobs(60, 1)
    tensors = fit_head(rows, states, 400, near_misses=blobs(30, 3)[1]).tensors
    fresh, blank = blobs(50, 2)[1], np.zeros((50, 1 << 14), np.float32)
    head = LabelHead(**tensors)
    x = (fresh.astype(float) - head.centre) * head.scales
    white = x + (x @ head.basis.T * head.gains) @ head.basis
    white /= np.linalg.norm(white, axis=1, keepdims=True)
    near, far = (np.sort(white @ k.T)[:, -3:].mean(1) for k in (head.examples, head.near_misses))
    without = classify(replace(head, examples=None, near_misses=None), fresh, blank)[1]
    np.testing.assert_allclose(classify(head, fresh, blank)[1] - without, near - far, atol=1e-4)


def test_spelling_features_keep_their_stored_meaning():
    pieces = [" hi ", " h", "hi", "i ", " hi", "hi "]
    assert spelling_features(["ＨI"], 1000).indices.tolist() == sorted(
        zlib.crc32(p.encode()) % 1000 for p in pieces
    )


def config_for(model, lesson, out, **changes):
    return tiny.teach_config(model, lesson, out, method="auto", steps=None, **changes)


@pytest.fixture(scope="module")
def labelled(genome, lesson, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    return teach(
        config_for(genome, lesson, folder / "p.cmf", min_precision=0.9), cache=folder / "cache"
    )


def test_auto_picks_labels_and_every_answer_has_its_confidence(labelled, cli):
    assert (labelled["status"], labelled["method"]["name"]) == ("active", "labels")
    assert "coverage" in Path(labelled["reports"][0]).read_text("utf-8")
    [reply] = cli("run", labelled["out"], "-p", PARCEL, "--json").json
    assert (reply["text"], reply["target"], reply["runners_up"][0]["label"]) == (
        "s",
        "parcels",
        "n",
    )
    assert reply["confidence"] + reply["runners_up"][0]["confidence"] == pytest.approx(1)
    lanes = Lanes(labelled["out"])
    alone, pinned = lanes.decide([PARCEL])[0], lanes.decide(["hi", PARCEL], "parcels")[1]
    assert alone.choice == pinned.choice
    assert (
        "nothing to merge" in cli("export", labelled["out"], "--skill", "parcels", "--out", "x").err
    )


def test_the_head_and_not_the_router_learns_near_misses(labelled, genome, lesson, tmp_path):
    near = [tiny.parcel(n).partition(">>")[0] + "<< LOST LOST" for n in range(60)]
    path = tiny.write_jsonl(tmp_path / "near.jsonl", near)
    config = config_for(genome, lesson, tmp_path / "p.cmf", near_miss=path)
    report = teach(config, cache=Path(labelled["out"]).with_name("cache"))
    file, held_out = cmf.open(report["out"]), report["near_misses"]
    assert file.skill("parcels")["labels"]["near_misses"] + held_out["n"] == 60
    assert (held_out["count"], file.header["router"]["measured"]["n_near_miss"]) == (0, 0)


def test_a_skill_in_doubt_declines_and_the_audit_sees_the_lost_recall(
    labelled, genome, lesson, tmp_path
):
    path = shutil.copy(labelled["out"], tmp_path)
    cmf.update_header(path, lambda header: header["skills"][0]["labels"].update(min_similarity=1e6))
    lanes = Lanes(path)
    [reply] = lanes.run([PARCEL], 4)
    assert reply.decision.reason == "parcels declined: it is far from every label"
    assert reply.text == Lanes(genome).run([PARCEL], 4)[0].text
    assert lanes.run([PARCEL], route="parcels")[0].text == "s"
    checks = audit(path, genome, lesson["general_gate"], {"parcels": lesson["gate_examples"]})[
        "checks"
    ]
    assert [c["name"] for c in checks if c["status"] == "fail"] == [
        "stored_gates",
        "g3_recall",
        "quality",
    ]


def test_the_gate_fails_a_head_that_is_less_precise_than_asked(labelled, lesson, tmp_path, cli):
    rows = tiny.read_jsonl(lesson["gate_examples"])
    noisy = [row | {"response": "x"} for row in rows[:6]] + rows[6:]
    outcome = cli(
        "quality-eval",
        labelled["out"],
        "--id",
        "parcels",
        "--examples",
        tiny.write_jsonl(tmp_path / "g", noisy),
    )
    assert (outcome.code, outcome.json["failures"]) == (1, ["precision"])


def test_a_replacement_runs_no_known_prompt_again_and_rolls_back(
    labelled, lesson, tmp_path, monkeypatch, cli
):
    def counted(model, texts, *rest, compute=state_cache.compute_phi):
        read.extend(texts)
        return compute(model, texts, *rest)

    read, out = [], tmp_path / "p.cmf"
    monkeypatch.setattr(state_cache, "compute_phi", counted)
    config = config_for(labelled["out"], lesson, out, replace="parcels")
    report = teach(config, cache=Path(labelled["out"]).with_name("cache"))
    assert (report["skills"], read) == ({"parcels": "retired", "parcels-v2": "active"}, [])
    assert cli("rollback", out, "--id", "parcels").code == 0
    assert Lanes(out).run([PARCEL])[0].decision.target == "parcels"


@pytest.mark.parametrize(
    ("change", "error"),
    [({"version": 2}, UnsupportedError), ({"names": ["a", "b", "c"]}, FormatError)],
)
def test_a_record_that_cannot_be_read_rightly_is_refused(labelled, tmp_path, change, error):
    path = shutil.copy(labelled["out"], tmp_path)
    with pytest.raises(error):
        cmf.update_header(path, lambda header: header["skills"][0]["labels"].update(change))
