import json

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.data import Row, read_examples
from cmfjax.engine.scoring import agreement
from cmfjax.gates import quality_eval
from cmfjax.gates.checks import quality
from cmfjax.gates.checks.answers import Answer
from cmfjax.gates.checks.scorers import JsonMatch, choose_scorer
from cmfjax.gates.gate import Sample, Trial
from cmfjax.gates.table import QUALITY
from cmfjax.routing import Decision, Lanes
from tests.support import edits


@pytest.mark.parametrize("metric", ["exact_match", "loss"])
def test_a_trained_skill_passes_and_a_copy_of_the_backbone_fails(
    taught, lesson, genome_copy, metric
):
    rows = read_examples(lesson["gate_examples"])
    assert quality_eval(Lanes(taught.path), rows, "parcels", metric=metric)["gate"]["pass"]
    cmf.append_skill(genome_copy, *edits.ffn_skill(genome_copy, factor=1.0))
    report = quality_eval(Lanes(genome_copy), rows, "extra", metric=metric)
    assert report["skill"] == report["backbone"]
    assert not report["gate"]["pass"]


def test_a_few_wins_could_be_chance(taught, lesson):
    report = quality_eval(Lanes(taught.path), read_examples(lesson["gate_examples"])[:5], "parcels")
    assert (report["gained"], report["gate"]["pass"]) == (5, False)


def test_training_examples_are_refused(taught, lesson, cli):
    outcome = cli("quality-eval", taught.path, "--id", "parcels", "--examples", lesson["examples"])
    assert outcome.code == 2
    assert "was used in training or calibration when this model was taught" in outcome.err


@pytest.mark.parametrize(
    ("response", "metric"),
    [
        ("place=town {}", "exact_match"),
        ("Yes, it is.", "exact_match"),
        ('{{"n": {}}}', "json"),
        ("Take the {} bus and walk.", "chrf"),
    ],
)
def test_the_metric_follows_the_kind_of_response(response, metric):
    assert choose_scorer("auto", [Row("", response.format(n)) for n in range(9)]).name == metric


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('{"b":[1.0,{}],"a":"x"}', 1),
        ('{"a": "x", "b": [true, {}]}', 0),
        ('{"a": "x", "b": ["1", {}]}', 0),
        ('{"a": "x", "b": [1, []]}', 0),
        ('{"a": "x", "b": [1, {}]', 0),
    ],
)
def test_json_is_compared_by_value(answer, score):
    assert JsonMatch().score(answer, Row("", '{"a": "x", "b": [1, {}]}')) == score


def test_fields_and_labels_are_counted():
    rows = [Row("", '{"a": 1, "b": 2}')] * 3
    found = JsonMatch().details(['{"a": 1, "b": 2}', '{"a": 1, "c": 2}', "no"], rows)
    assert (found["valid_json"]["count"], found["field_f1"]) == (2, 2 * 3 / (4 + 6))
    assert {f["name"]: f["f1"] for f in found["by_field"]} == {"a": 0.8, "b": 0.5, "c": 0}
    rows = [Row("", label) for label in "aaab"]
    found = choose_scorer("auto", rows).details([*"aabb"], rows)
    assert found["macro_f1"] == pytest.approx((4 / 5 + 2 / 3) / 2)
    assert found["confusions"] == [{"expected": "a", "answer": "b", "count": 1}]


@pytest.fixture
def judge(taught, monkeypatch):
    """The gate's verdict on planted answers. The backbone's are all wrong."""
    lanes = Lanes(taught.path)

    def run(expected, answers, previous=None, missed=0, taker=None, stopped=True, **settings):
        def planted(model, *_, give_up):
            texts = ["?"] * len(expected) if give_up else remaining.pop(0)
            return [Answer(text, stopped) for text in texts]

        remaining = [answers, previous]
        monkeypatch.setattr(quality, "answer_all", planted)
        own = Sample(lanes, [Row(f"row {n}", text) for n, text in enumerate(expected)])
        picks = [taker] * missed + ["parcels"] * (len(expected) - missed)
        vars(own)["decisions"] = [Decision(pick, "planted") for pick in picks]
        trial = Trial(own, own, "parcels", lanes, previous=previous and "parcels", **settings)
        return QUALITY.run(trial)

    return run


CALLS = [json.dumps({"n": n}) for n in range(90)]


def test_calls_that_are_mostly_wrong_fail_unless_the_user_accepts_that(judge):
    answers = CALLS[:30] + ["{}"] * 60
    assert judge(CALLS, CALLS[:1] + ["{}"] * 89).report["failures"] == [
        "min_score",
        "backbone",
        "commonest",
    ]
    failed, allowed = judge(CALLS, answers), judge(CALLS, answers, min_score=0.3)
    assert (failed.report["failures"], "--min-score" in failed.advice) == (["min_score"], True)
    assert (allowed.passed, QUALITY.overrides(allowed.report)) == (True, {"min_score": 0.3})


@pytest.mark.parametrize("taker", [None, "another skill"])
def test_the_router_s_misses_count_against_the_score(judge, taker):
    report = judge(CALLS, CALLS, missed=46, taker=taker).report
    assert (report["skill"]["rate"], report["failures"]) == (1, ["min_score"])


def test_one_answer_to_everything_fails_and_so_do_random_labels(judge):
    constant = judge(["k"] * 52 + ["x"] * 8, ["k"] * 60)
    assert constant.report["failures"] == ["commonest", "label"]
    assert "commonest" in constant.evidence and "'x' (0 of 8 right)" in constant.evidence
    expected, answers = (
        np.random.default_rng(0).choice([*"abcdefghijklmnopqrstuvwxyz"], (2, 150)).tolist()
    )
    assert "commonest" in judge(expected, answers, min_score=0).report["failures"]
    assert judge(["k"] * 190 + ["x"] * 10, ["k"] * 191 + ["x"] * 9).passed


def test_a_clearly_worse_version_fails_unless_allowed(judge):
    worse = CALLS[:50] + ["{}"] * 40
    assert judge(CALLS, worse, CALLS).report["failures"] == ["previous"]
    assert judge(CALLS, CALLS[:88] + ["{}"] * 2, CALLS).passed
    allowed = judge(CALLS, worse, CALLS, allow_worse=True)
    assert (allowed.passed, QUALITY.overrides(allowed.report)) == (True, {"allow_worse": True})


def test_free_text_must_stop_and_lower_the_loss(judge, monkeypatch):
    texts = [f"Take the {name} bus, then walk {name * 9}." for name in "abcdefghijkl"]

    def failures(skill_loss, answers=texts, **settings):
        planted = iter([np.full(12, 11.6), np.full(12, skill_loss)])
        monkeypatch.setattr(quality, "losses", lambda *_: next(planted))
        return judge(texts, answers, **settings).report["failures"]

    assert failures(2.0) == []
    assert failures(11.595, metric="loss") == ["loss"]
    assert failures(2.0, stopped=False) == ["unfinished"]
    assert "unfinished" in failures(2.0, [f"{text} " * 4 for text in texts[:2]] + texts[2:])


def test_the_nearest_example_is_shown_beside_the_score(judge):
    known = [Row(f"Row {n}!", text) for n, text in enumerate(CALLS[:45])]
    assert (
        judge(CALLS, CALLS, train_rows=known).report["baselines"]["nearest_example"]["rate"] == 0.5
    )


def test_agreement_is_whole_only_for_the_backbone_itself(taught):
    lanes = Lanes(taught.path)
    prompts = [lanes.frame.encode_prompt(f"why {n}") for n in range(9)]
    assert agreement(lanes.lane(), lanes.lane(), prompts, 6)["rate"] == 1
    assert agreement(lanes.lane(), lanes.lane("parcels"), prompts, 6)["rate"] < 1
