import json

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.data import Conversation, Row, read_examples
from cmfjax.engine.scoring import agreement
from cmfjax.errors import InputError
from cmfjax.gates import quality_eval
from cmfjax.gates.checks import quality
from cmfjax.gates.checks.answers import Answer
from cmfjax.gates.checks.scorers import JsonMatch, choose_scorer
from cmfjax.gates.checks.values import values_of
from cmfjax.gates.gate import Sample, Trial
from cmfjax.gates.table import QUALITY
from cmfjax.routing import Decision, Lanes
from tests.support import edits
from tools.datasets import lessons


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


def prompt(number):
    return "row " + "".join("abcdefghij"[int(digit)] for digit in str(number))


@pytest.fixture
def judge(taught, monkeypatch):
    """The gate's verdict on planted answers. The backbone's are all wrong."""
    lanes = Lanes(taught.path)

    def run(
        expected,
        answers,
        previous=None,
        missed=0,
        taker=None,
        stopped=True,
        prompts=None,
        **settings,
    ):
        def planted(model, rows, *_, give_up):
            texts = ["?"] * len(expected) if give_up else remaining.pop(0)
            return [Answer(texts[own.rows.index(row)], stopped) for row in rows]

        remaining = [answers, previous]
        monkeypatch.setattr(quality, "answer_all", planted)
        asked = zip(prompts or map(prompt, range(len(expected))), expected, strict=True)
        own = Sample(lanes, [Row("", text).asking(request) for request, text in asked])
        picks = [taker] * missed + ["parcels"] * (len(expected) - missed)
        vars(own)["decisions"] = [Decision(pick, "planted") for pick in picks]
        trial = Trial(own, own, "parcels", lanes, previous=previous and "parcels", **settings)
        return QUALITY.run(trial)

    def learned(model, rows):
        return np.linspace(0.9, 1.1, len(rows)) * (3 if model is lanes.lane() else 0.3)

    monkeypatch.setattr(quality, "losses", learned)

    return run


CALLS = [json.dumps({"n": n}) for n in range(90)]


def test_calls_that_are_mostly_wrong_fail_unless_the_user_accepts_that(judge):
    answers = CALLS[:30] + ["{}"] * 60
    assert judge(CALLS, CALLS[:1] + ["{}"] * 89).report["failures"] == [
        "min_score",
        "backbone",
        "commonest",
        "copied_input",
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


def test_copies_count_once_and_not_at_all_if_they_were_taught(judge):
    prompts = [f"{prompt(n)} ticket {copy}" for n in range(30) for copy in range(1 + 20 * (n < 5))]
    expected = ["ab"[len(text.split()[1]) - 1] for text in prompts]
    answers = expected[:105] + ["?"] * 25
    report = judge(expected, answers, prompts=prompts).report
    assert (report["routed"]["count"], report["n"], report["near_copies"]) == (5, 30, 100)
    taught = [Row(f"{prompt(n)} ticket 99", "a") for n in range(5)]
    report = judge(expected, answers, prompts=prompts, train_rows=taught).report
    assert (report["routed"]["count"], report["n"]) == (0, 25)


def texts(rows):
    return [row["prompt"] for row in rows], [row["response"] for row in rows]


@pytest.mark.parametrize(
    ("sound", "junk", "failures"),
    [
        (lessons.queries(), lessons.queries(stuck_at=1111), {"values"}),
        (lessons.redactions(), lessons.redactions(hides=False), {"values", "copied_input"}),
    ],
)
def test_a_text_with_the_right_words_and_the_wrong_values_fails(judge, sound, junk, failures):
    (prompts, expected), known = texts(sound[1]), [Row(*row.values()) for row in sound[0]]
    assert judge(expected, expected, prompts=prompts, train_rows=known).passed
    report = judge(expected, texts(junk[1])[1], prompts=prompts, train_rows=known).report
    assert report["routed"]["mean"] > 0.8 and report["values"]["count"] == 0
    assert {*report["failures"]} == failures


@pytest.mark.parametrize(
    ("asked", "expected", "answer", "is_right"),
    [
        ("move 3 to shelf 5", "Moved 3 to 5.", "Shelf 5 now has 3.", True),
        ("move 3 to shelf 5", "Moved 3 to 5.", "Moved 5 to 3.", False),
        ("order 15", "We ordered 15.", "We ordered 150.", False),
        ("order 15", "We ordered 15.", "We ordered 15.5.", False),
        ("add 12 and 30", "12 and 30 make 42.", "12 and 30 make 41.", False),
        ("rows of pumps", "WHERE item = 'pumps';", "WHERE item = 'pump';", False),
        ("Please write to Graz", "Sent to Graz.", "Please note: sent to GRAZ.", True),
        ("Please write to Graz", "Sent to Graz.", "Sent to Brno.", False),
        ("Graz called at noon", "[TOWN] called at noon", "Graz called at noon", False),
        ("mail a@b.example now", "mail [ADDRESS] now", "mail a@b.example now", False),
        ("订单15号到了", "已收到15号。", "收到了15号。", True),
    ],
)
def test_values_are_checked_in_any_wording(asked, expected, answer, is_right):
    [values] = values_of([Row(asked, expected)])
    assert values.are_right(expected) and values.are_right(answer) == is_right


def test_a_vague_text_that_fits_every_prompt_fails(judge):
    words = np.random.default_rng(0).choice(lessons.ITEMS[:30], (60, 4))
    expected = [f"Here we keep {', '.join(own)}." for own in words]
    vague = [f"Here we keep {', '.join(np.roll(lessons.ITEMS[:30], n))}." for n in range(60)]
    assert judge(expected, vague).report["failures"] == ["other_prompt"]


def test_the_nearest_example_must_be_beaten_unless_answers_are_a_closed_set(judge):
    known = [Row(f"{prompt(n)} again, please", text) for n, text in enumerate(CALLS)]
    assert judge(CALLS, CALLS, train_rows=known).report["failures"] == ["nearest_example"]
    labels = [*"ab" * 45]
    known = [Row(row.prompt, label) for row, label in zip(known, labels, strict=True)]
    assert judge(labels, labels, train_rows=known).passed
    worse = judge(labels, labels[:70] + ["?"] * 20, train_rows=known)
    assert worse.report["failures"] == ["below_nearest"]


def test_answers_must_follow_a_system_prompt_that_decides_them(judge):
    def under(system, text):
        return Conversation.of(
            [{"role": "system", "content": system}, {"role": "user", "content": text}]
        )

    prompts = [under(shop, prompt(n)) for n in range(40) for shop in ("Shop 1", "Shop 2")]
    expected = [*"aabc" * 20]
    assert judge(expected, expected, prompts=prompts).passed
    assert judge(expected, [*"aabbaacc" * 10], prompts=prompts).report["failures"] == [
        "without_context"
    ]


def test_a_metric_of_the_users_own_is_named_by_its_module(judge, tmp_path, monkeypatch):
    (tmp_path / "own_judge.py").write_text(
        "import json\ndef odd(answer, row): return json.loads(answer)['n'] % 2\n"
        "def same(answer, row): return answer == row.response\n"
    )
    monkeypatch.chdir(tmp_path)
    passed = judge(CALLS, CALLS, metric="own_judge:same")
    assert passed.passed and passed.report["metric"] == "custom:same"
    assert judge(CALLS, CALLS[:30] + ["{}"] * 60, metric="own_judge:same").report["failures"] == [
        "min_score"
    ]
    for name, cause in (("own_judge:odd", "raised JSONDecodeError"), ("own_judge:no", "imported")):
        with pytest.raises(InputError, match=cause):
            judge(CALLS, CALLS, metric=name)


def test_agreement_is_whole_only_for_the_backbone_itself(taught):
    lanes = Lanes(taught.path)
    prompts = [lanes.frame.encode_prompt(f"why {n}") for n in range(9)]
    assert agreement(lanes.lane(), lanes.lane(), prompts, 6)["rate"] == 1
    assert agreement(lanes.lane(), lanes.lane("parcels"), prompts, 6)["rate"] < 1
