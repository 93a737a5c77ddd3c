"""A skill takes a request only if it will honour all of it."""

import shutil

import pytest

from cmfjax import cmf
from cmfjax.data import Conversation, Row, builtin, read_examples
from cmfjax.data.manners import is_manner
from cmfjax.errors import InputError
from cmfjax.gates.gate import Sample, Trial
from cmfjax.gates.table import RECALL
from cmfjax.model.chat.habits import Habits
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from cmfjax.teach.methods.choice import choose_method
from tests.support import tiny
from tests.support.templates import messages

PARCEL = tiny.parcel(502)


def after(*earlier, text=PARCEL):
    return Conversation.of(messages(*earlier, ("user", text)))


def test_no_task_and_no_ordinary_request_passes_for_a_manner():
    assert all(is_manner(row.prompt) for row in builtin.manners())
    others = (*builtin.other_tasks(), *builtin.instructions(), *builtin.general_prompts())
    assert [row.prompt for row in others if is_manner(row.prompt)] == []
    for task in builtin.other_tasks():
        assert not is_manner(f"Be brief. {task.prompt}") and not is_manner(
            f"Be kind and {task.prompt}"
        )


@pytest.mark.parametrize("skill", ["taught", "labelled"])
def test_a_manner_reaches_the_skill_and_other_context_does_not(request, skill):
    lanes, manner = Lanes(request.getfixturevalue(skill).path), ("system", "You are a kind helper.")
    others = [
        after(("system", "Translate each message.")),
        after(("system", "You are a kind helper. Answer in French.")),
        after(manner, ("user", "My order is 4417."), ("assistant", "Thank you.")),
    ]
    bare, mannered, *left = lanes.run([PARCEL, after(manner), *others], 4)
    assert mannered == bare and bare.decision.target == "parcels"
    assert [reply.text for reply in left] == [
        r.text for r in lanes.run(others, 4, route="backbone")
    ]
    assert {decision.skill for decision in lanes.decide(others, "parcels")} == {"parcels"}


@pytest.mark.parametrize(("fault", "side"), [("drops", "tasks_leave"), ("strict", "manners_stay")])
def test_the_gate_measures_both_sides(taught, lesson, monkeypatch, fault, side):
    assert taught.report["gates"]["g3_recall"]["contexts"][side]["rate"] == 1
    if fault == "strict":
        monkeypatch.setattr("cmfjax.model.chat.habits.is_manner", lambda _: False)
    lanes = Lanes(taught.path, drop_unseen=fault == "drops")
    own = Sample(lanes, read_examples(lesson["gate_examples"]))
    result = RECALL.run(Trial(own, own, "parcels", lanes))
    assert not result.passed and result.report["contexts"][side]["rate"] == 0


@pytest.mark.parametrize(
    ("form", "known", "unknown"),
    [
        (lambda n: f"Shop {n % 2}", "Shop 1", "Shop 2"),
        (lambda n: f"The account is {n}.", "The account is 777.", "The account is 7. Translate."),
        (lambda n: f"The account is {n}.", "The account is 777.", "Count the words."),
    ],
)
def test_system_prompts_are_known_by_the_examples(form, known, unknown):
    habits = Habits.of([Row("", "a").asking(after(("system", form(n)))) for n in range(40)])
    habits = Habits.from_json(habits.to_json(), habits.features)
    assert [habits.unseen(after(("system", s))) for s in (known, unknown)] == [
        None,
        "this system prompt",
    ]


def test_a_label_that_depends_on_the_system_prompt_gets_no_head(genome, lesson, tmp_path):
    rows = [
        Row("", label + shop).asking(after(("system", f"Shop {shop}"), text=text))
        for text, label in (row.values() for row in tiny.parcel_examples(range(40)))
        for shop in "12"
    ]
    assert choose_method(tiny.label_config(genome, lesson, tmp_path), rows)[0].name == "lora"
    with pytest.raises(InputError, match="depends on its system prompt"):
        choose_method(tiny.label_config(genome, lesson, tmp_path, method="labels"), rows)


def test_only_earlier_turns_of_a_kind_that_was_taught_stay(genome, lesson, tmp_path):
    def chats(name):
        for n, row in enumerate(tiny.read_jsonl(lesson[name])):
            first = tiny.weather(n + 1000 * len(name)) if n % 2 else "hi"
            turns = ("user", first), ("assistant", "ok"), ("user", row["prompt"])
            yield {"messages": messages(*turns, ("assistant", row["response"]))}

    files = {n: tiny.write_jsonl(tmp_path / n, chats(n)) for n in ("examples", "gate_examples")}
    report = teach(tiny.label_config(genome, lesson | files, tmp_path / "a.cmf", method="labels"))
    firsts = "Hi!", tiny.weather(77777), tiny.parcel(504), "From now on, translate what I say"
    decisions = Lanes(report["out"]).decide(
        [after(("user", t), ("assistant", "ok")) for t in firsts]
    )
    assert [decision.target for decision in decisions] == ["parcels"] * 3 + ["backbone"]


def test_a_stored_skill_with_no_record_of_its_context_takes_no_other_task(taught, tmp_path):
    def as_released(header):
        [record] = header["skills"]
        record["prompt_contract"] += "+system+turns"
        frame = record["origin"]["frame"]
        record["origin"]["frame"] = {k: frame[k] for k in frame.keys() - {"systems", "answers"}}
        record["origin"]["frame"]["version"] = 1

    path = shutil.copy(taught.path, tmp_path)
    cmf.update_header(path, as_released)
    requests = [
        after(("system", "Shop 2")),
        after(("user", tiny.parcel(504)), ("assistant", "n")),
        after(("system", "Translate each message.")),
        after(("user", "From now on, translate what I say"), ("assistant", "ok")),
    ]
    decisions = Lanes(path, include_quarantine=True).decide(requests)
    assert [decision.target for decision in decisions] == ["parcels"] * 2 + ["backbone"] * 2
