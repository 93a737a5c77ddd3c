"""From a server's log to the next version, and back."""

import csv
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.data import Conversation, Row, read_examples
from cmfjax.data.exchange import row_from_json, row_to_json
from cmfjax.data.traffic import FALLBACK, Exchange
from cmfjax.errors import InputError
from cmfjax.gates import rollback
from cmfjax.gates.checks.succession import Side, compare_versions
from cmfjax.improve import NoNextVersionError, improve
from cmfjax.improve.choosing import choose
from cmfjax.improve.subject import Subject
from cmfjax.improve.views import select_rows
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import Evidence
from cmfjax.teach import teach
from tests.support import tiny
from tests.support.serving import ask, eventually, said, serving, tell
from tests.support.templates import WEATHER, call, messages


def eastern(number):
    return tiny.parcel(number).partition(">>")[0] + ">> EAST EAST EAST"


def write_log(path, answers, by=FALLBACK, feedback=False):
    """`answers` are by prompt. With `feedback` they are people's corrections."""
    rows = []
    for number, (prompt, answer) in enumerate(answers.items()):
        own = {"id": f"{path.stem}{number}", "version": 2}
        reply = {"answer": "?" if feedback else answer, "answered_by": by, "finish_reason": "stop"}
        asked = {"prompt": prompt, "request": {"messages": messages(("user", prompt))}}
        rows.append(own | asked | reply | {"src": by, "confidence": 0.5 + number / 1000})
        rows += [own | {"feedback": {"response": answer}}] * feedback
    return tiny.write_jsonl(path, rows)


def rightly(numbers):
    return {tiny.parcel(number): "ns"[number % 2] for number in numbers}


def gate_of(path):
    lesson = Subject.of(path, "parcels").lesson(None)[0]
    return [row.prompt for row in (*lesson.gate, *lesson.grown)], {
        row.prompt for row in lesson.train
    }


def test_corrections_make_a_version_that_the_server_takes_up_and_rollback_undoes(
    labelled, tmp_path, cli
):
    path, log, new = labelled.copy_to(tmp_path), tmp_path / "log.jsonl", eastern(9999)
    round_of = (
        "improve",
        path,
        "--skill",
        "parcels",
        "--log",
        log,
        "--out",
        path,
        "--force",
        "--json",
    )
    with serving(path, log=log, otherwise="No.") as client, ThreadPoolExecutor(1) as pool:
        replies = [ask(client, eastern(number)) for number in range(2000, 2080)]
        unchanged = cli(*round_of)
        assert unchanged.code == 1 and "80 unconfirmed" in unchanged.err
        for reply in replies:
            tell(client, reply.id, response="n")

        def keep_asking():
            for _ in count():
                reply = ask(client, tiny.parcel(503), "parcels:parcels")
                assert said(reply) == "s"
                if reply.route["target"] == "parcels-v2":
                    return

        asking = pool.submit(keep_asking)
        try:
            report = cli(*round_of).json
            assert report["pass"]
            asking.result(120)
        finally:
            client.api_key = "key" if asking.done() else "wrong"
        assert said(ask(client, new)) == "n"
        assert cli("run", path, "-p", new, "--route", "parcels", "--json").json[0]["text"] == "n"
        compared = report["gates"]["quality"]["succession"]
        assert compared["mended"] and not compared["broke"]
        assert all("EAST" in row["prompt"] for row in compared["mended"])
        assert f"Mended: {len(compared['mended'])}" in path.with_suffix(".report.html").read_text()

        (first, _), (second, trained) = gate_of(labelled.path), gate_of(path)
        assert second[: len(first)] == first != second and trained.isdisjoint(second)
        assert trained > gate_of(labelled.path)[1] and cli(*round_of).code == 1
        more = write_log(
            tmp_path / "more.jsonl",
            rightly(range(3000, 3040)) | dict.fromkeys(second, "s"),
            "parcels-v2",
            True,
        )
        assert improve(path, "parcels", more, tmp_path / "third.cmf")["pass"]
        third, later = gate_of(tmp_path / "third.cmf")
        assert third[: len(second)] == second and later > trained and later.isdisjoint(third)

        assert rollback(path, "parcels")["pass"]
        eventually(lambda: ask(client, tiny.parcel(503)).route["target"] == "parcels")
    assert Lanes(path).decide([new])[0].choice == Lanes(labelled.path).decide([new])[0].choice


@pytest.fixture(scope="module")
def plain(genome, lesson, tmp_path_factory):
    """It asks for no precision, so only the gates stand between it and a bad log."""
    return teach(tiny.label_config(genome, lesson, tmp_path_factory.mktemp("plain") / "a.cmf"))[
        "out"
    ]


def test_a_broken_teacher_puts_nothing_in_service(plain, tmp_path, cli):
    flipped = {tiny.parcel(number): "sn"[number % 2] for number in range(2000, 2500)}
    log = write_log(tmp_path / "log.jsonl", flipped)
    ran = cli("improve", plain, "--skill", "parcels", "--log", log, "--out", tmp_path / "b.cmf")
    assert ran.code == 1 and "not shown to be as good" in ran.out
    asked = [*map(tiny.parcel, range(500, 510))]
    assert Lanes(tmp_path / "b.cmf").run(asked) == Lanes(plain).run(asked)


def test_wrong_feedback_puts_no_worse_version_in_service(plain, tmp_path):
    rng = random.Random(0)
    noisy = {tiny.parcel(n): "ns"[(n + (rng.random() < 0.3)) % 2] for n in range(2000, 2300)}
    log = write_log(tmp_path / "log.jsonl", noisy, "parcels", feedback=True)
    report, truth = (
        improve(plain, "parcels", log, tmp_path / "b.cmf"),
        rightly(range(5000, 5100)),
    )

    def right(path):
        return sum(
            reply.text == label
            for reply, label in zip(Lanes(path).run([*truth], 1), truth.values(), strict=True)
        )

    assert right(report["out"]) >= right(plain)


def test_a_log_that_puts_the_precision_out_of_reach_makes_no_version(labelled, tmp_path):
    log = tmp_path / "log.jsonl"
    flipped = {tiny.parcel(number): "sn"[number % 2] for number in range(2000, 2500)}
    with pytest.raises(NoNextVersionError, match="contradict"):
        improve(labelled.path, "parcels", write_log(log, flipped), tmp_path / "b.cmf")


@pytest.mark.parametrize(
    ("first", "later", "passes"),
    [
        ([0] * 100, [1] * 9 + [0] * 91, True),
        ([0] * 100, [0] * 100, True),
        ([-1] + [0] * 99, [1] * 100, False),
        ([1, -1] * 20 + [0] * 60, [0] * 100, False),
    ],
)
def test_no_worse_must_be_shown_and_new_rows_cannot_outvote_the_first(first, later, passes):
    rows, gains = [Row("a")] * 100 + [Row("b", by="fallback")] * 100, np.array(first + later)
    old, new = (
        Side([""] * 200, scores.astype(float), np.ones(200, bool))
        for scores in (gains < 0, gains > 0)
    )
    assert compare_versions(rows, old, new)["pass"] == passes


def test_which_rows_teach_and_in_what_order(labelled):
    subject = Subject.of(labelled.path, "parcels")
    earlier, _ = subject.lesson(None)

    def exchange(prompt, answer, by=FALLBACK, **feedback):
        return Exchange("", Row("", answer).asking(prompt), by, **feedback)

    task = Conversation.of(messages(("system", "Translate."), ("user", tiny.parcel(2005))))
    trained = [row.prompt for row in earlier.train]
    subject.evidence.classes["parcels"].used_digests.extend(
        Row(tiny.parcel(n)).digest for n in range(2000, 2010)
    )
    log = [
        exchange(tiny.parcel(2000), "n", "parcels", good=True),
        exchange(tiny.parcel(2001), "n", "parcels", correction="S"),
        exchange(tiny.parcel(2001), "n"),
        exchange(tiny.parcel(2002), "n"),
        exchange(tiny.parcel(2003), "s", "parcels"),
        exchange(tiny.parcel(2004), "s", good=False),
        exchange(task, "s"),
        exchange("Who wrote Hamlet?", "n"),
        exchange(tiny.parcel(2006), "It is the north side."),
        exchange(earlier.gate[0].prompt, "n", correction="s"),
        exchange(trained[0], "n", correction="s"),
        exchange(trained[1], "n"),
    ]
    choice = choose(subject, earlier, log)
    assert [(row.prompt, row.response, row.by) for row in choice.learned] == [
        (trained[0], "s", "correction"),
        (tiny.parcel(2001), "s", "correction"),
        (tiny.parcel(2002), "n", "fallback"),
        (tiny.parcel(2000), "n", "confirmed"),
    ]
    assert choice.first == earlier.train[1:]
    assert choice.left_out == {"unconfirmed": 1, "bad": 1, "topic": 2, "form": 1, "gate": 1}
    rows, identity = select_rows(subject.frame, choice.learned, choice.first, 3)
    assert rows == choice.first + choice.learned[:3]
    assert identity != select_rows(subject.frame, choice.learned[1:], choice.first, 3)[1]

    withdrawn = [exchange(tiny.parcel(2002), "n", good=False)]
    again = choose(subject, replace(earlier, train=choice.first + choice.learned), withdrawn)
    assert (again.new, len(again.learned)) == (1, 3)


def test_a_review_sheet_is_written_and_read_back(labelled, tmp_path, cli):
    prompts = ["=" + tiny.parcel(1999), *map(tiny.parcel, range(2000, 2030))]
    log, sheet = (
        write_log(tmp_path / "log.jsonl", dict.fromkeys(prompts, "n"), "parcels"),
        tmp_path / "r.csv",
    )
    with log.open("a") as stream:
        stream.write(json.dumps({"id": "log7", "version": 2, "feedback": {"good": False}}) + "\n")
    command = "improve", labelled.path, "--skill", "parcels", "--log", log, "--review", sheet
    assert cli(*command, "--json").json["rows"] == 31
    with sheet.open() as stream:
        rows = [*csv.DictReader(stream)]
    assert (rows[0]["id"], rows[0]["why"]) == ("log7", "marked bad")
    assert "'" + prompts[0] in [row["prompt"] for row in rows]

    def fill(verdict):
        with sheet.open("w", encoding="utf-8-sig", newline="") as stream:
            writer = csv.DictWriter(stream, rows[0], delimiter=";")
            writer.writeheader()
            for row in rows:
                is_north = row["prompt"].endswith(("NORTH", "SNOW"))
                writer.writerow(row | ({"good": verdict} if is_north else {"response": "s"}))
        return cli(*command, "--out", tmp_path / "b.cmf", "--json")

    assert "good must be yes or no" in fill("perhaps").err
    learned = fill("Yes").json["traffic"]
    assert learned["learned"].keys() == {"correction", "confirmed"}
    assert sum(learned["learned"].values()) + learned["held_out"] == 31 - learned["left_out"].get(
        "gate", 0
    )


def test_a_skill_that_generates_keeps_its_settings_and_the_other_skills(labelled, lesson, tmp_path):
    files = lesson | {
        name: tiny.write_jsonl(tmp_path / name, tiny.weather_examples(numbers))
        for name, numbers in {"examples": range(120), "gate_examples": range(200, 240)}.items()
    }
    both = teach(
        tiny.teach_config(labelled.path, files, tmp_path / "a.cmf", id="weather", method="lora")
    )
    answers = {row["prompt"]: row["response"] for row in tiny.weather_examples(range(300, 340))}
    with pytest.raises(NoNextVersionError, match="other topics"):
        improve(
            both["out"],
            "parcels",
            write_log(tmp_path / "l", answers, "weather", True),
            tmp_path / "b.cmf",
        )
    report = improve(both["out"], "weather", tmp_path / "l", tmp_path / "b.cmf")
    assert (report["config"]["steps"], report["method"]["name"]) == (60, "lora")
    assert report["skills"] == {"parcels": "active", "weather": "retired", "weather-v2": "active"}


def test_a_skill_whose_sidecar_has_no_examples_takes_them_as_a_file(labelled, lesson, tmp_path):
    path = labelled.copy_to(tmp_path)
    classes = Evidence.of(cmf.open(path)).classes
    reference = Evidence(
        {name: replace(kept, lesson=None) for name, kept in classes.items()}
    ).save_beside(path)
    cmf.update_header(path, lambda header: header["skills"][0]["origin"].update(evidence=reference))
    log = write_log(tmp_path / "log.jsonl", rightly(range(2000, 2020)))
    with pytest.raises(InputError, match="--examples"):
        improve(path, "parcels", log, tmp_path / "b.cmf")
    assert improve(path, "parcels", log, tmp_path / "b.cmf", examples=lesson["examples"])["pass"]


def test_the_sidecar_keeps_a_whole_conversation(tmp_path):
    turns = messages(("system", "Be kind."), ("user", "Rain?"))
    turns += [
        {"role": "assistant", "tool_calls": [call()]},
        {"role": "tool", "content": "No", "tool_call_id": "a"},
    ]
    record = {"messages": turns + messages(("assistant", "No.")), "tools": [WEATHER]}
    [row] = read_examples(tiny.write_jsonl(tmp_path / "a", [record]))
    assert row_from_json(json.loads(json.dumps(row_to_json(row)))) == replace(row, file="a")
