"""`teach --teacher`, against a stand-in on loopback."""

import json
from collections import Counter
from itertools import count

import pytest

from cmfjax.errors import InputError
from cmfjax.routing import Lanes
from cmfjax.teach import dry_run, teach
from cmfjax.teach.preparation import Prepared
from tests.support import tiny
from tools.examples.stand_in_teacher import standing_in


def side_of(prompt):
    return "n" if prompt.endswith(("NORTH", "SNOW")) else "s"


@pytest.fixture
def configured(genome, lesson, tmp_path):
    def config(server, rows=None, **changes):
        rows = rows or [tiny.parcel(number) for number in range(0, 840, 7)]
        files = lesson | {"examples": tiny.write_jsonl(tmp_path / "asked.jsonl", rows)}
        own = {"teacher": server.url, "teacher_model": "large"} | changes
        return tiny.label_config(genome, files, tmp_path / "a.cmf", **own)

    return config


def note_on_authors(report):
    return next(n["text"] for n in report["notes"] if n["topic"] == "Who gave the answers")


def test_a_run_that_is_stopped_never_pays_twice_or_stores_the_key(
    configured, tmp_path, monkeypatch
):
    monkeypatch.setenv("CMFJAX_TEACHER_KEY", "s3cret-key")
    calls, paid = count(), Counter()

    def answer(prompt):
        if fault := {3: 429, 5: 503, 50: 401}.get(next(calls)):
            return fault
        paid[prompt] += 1
        return side_of(prompt)

    with standing_in(answer) as server:
        with pytest.raises(InputError, match="needs 120 more calls"):
            teach(configured(server, teacher_calls=100))
        with pytest.raises(InputError, match="dry run"):
            dry_run(configured(server))
        assert server.asked == []
        with pytest.raises(InputError, match="set CMFJAX_TEACHER_KEY"):
            teach(configured(server))
        assert len(paid) < 60
        report = teach(configured(server))
    assert (len(paid), max(paid.values())) == (120, 1)
    assert server.asked[0][1]["Authorization"] == "Bearer s3cret-key"
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.iterdir())
    assert (tmp_path / "a.teacher.jsonl").stat().st_mode & 0o77 == 0
    assert Lanes(report["out"]).run([tiny.parcel(503)])[0].text == "s"
    assert "model-labelled" in note_on_authors(report)
    assert note_on_authors(report).endswith("agreement with people.")


def test_it_writes_prompts_from_a_description_and_a_few_examples(configured):
    numbers = count(1000)

    def answer(prompt):
        if "JSON list" not in prompt:
            return f"**{side_of(prompt).upper()}**"
        return "Here:\n" + json.dumps(
            [tiny.parcel(0), *(tiny.parcel(next(numbers)) for _ in range(19))]
        )

    few = tiny.parcel_examples(range(6))
    with standing_in(answer) as server:
        report = teach(
            configured(
                server, few, describe="Name the side.", write_prompts=150, gate_examples=None
            )
        )
    sets = report["data"]["sets"]
    assert report["pass"] and report["head"]["labels"] == 2
    assert sum(sets[name]["authors"]["written"] for name in ("train", "calibration", "gate")) == 150
    assert note_on_authors(report).endswith("agreement with a teacher.")
    assert server.asked[-1][0]["messages"][0]["content"].startswith("Name the side.")


@pytest.mark.parametrize("answer", ["", 400])
def test_a_teacher_that_gives_nothing_is_not_asked_everything(configured, answer):
    with standing_in(lambda _: answer) as server, pytest.raises(InputError, match="none of the"):
        teach(configured(server))
    assert len(server.asked) < 100


def test_a_row_that_gets_no_answer_is_named_and_left_out(configured):
    rows = [*tiny.parcel_examples(range(0, 140, 7)), *map(tiny.parcel, range(1000, 1020))]
    with standing_in(lambda p: "" if p == rows[-1] else side_of(p)) as server:
        with pytest.warns(match="line 40: the teacher's answer cannot be used"):
            taught = Prepared.of(configured(server, rows)).inputs.taught
        assert len(server.asked) == 20
    assert Counter(row.by for row in taught) == {"": 20, "teacher": 19}
