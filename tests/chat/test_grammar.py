"""The schema that a skill learns: it allows every example, and nothing that does not parse."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from cmfjax.data import Conversation, Row
from cmfjax.data.answers import Answer
from cmfjax.data.messages import ToolCall
from cmfjax.engine.schemas import Constraint
from cmfjax.errors import UnsupportedError
from cmfjax.model import Model
from cmfjax.routing import Lanes, RoutedModel
from cmfjax.teach import teach
from tests.support import tiny
from tests.support.templates import TEMPLATES, WEATHER, messages, write_chat_files
from tools.datasets import lessons

VALUES = [
    {"town": "Zürich", "n": 1, "tags": ["a", 'b "c"'], "at": {"x": 1.5}},
    {"n": -20, "town": "a\nb", "tags": [], "at": None, "ok": True},
] * 3
CALLS = [ToolCall("book", '{"town": "Oslo", "n": 2}'), ToolCall("ring", "{}")]


def model_of(folder, responses, template="plain", request=None):
    frames, frame = write_chat_files(folder, TEMPLATES[template]), "template"
    rows = [Row("", response).asking(request or "ask") for response in responses]
    config = SimpleNamespace(vocab=frames.vocabulary.tokenizer.get_vocab_size())
    return Model(config, None, frames.for_learning(rows, frame))


def allows(model, response, request="ask"):
    constraint = Constraint.of(model, request)
    for token in model.frame.encode_reply(response):
        if not constraint.allowed()[token]:
            return False
        constraint.consume(token)
    return True


def at_random(model, seed):
    constraint, rng, ids = Constraint.of(model, "ask"), np.random.default_rng(seed), []
    while not ids or ids[-1] not in model.frame.stop_ids:
        ids.append(int(rng.choice(np.flatnonzero(constraint.allowed()))))
        constraint.consume(ids[-1])
        assert len(ids) < 1024
    return model.frame.answer(ids)


@pytest.mark.parametrize(
    "style",
    [{}, {"indent": 2, "ensure_ascii": False}, {"separators": (",", ":")}, {"sort_keys": True}],
)
def test_json_keeps_its_style_and_random_tokens_parse(tmp_path, style):
    responses = [json.dumps(value, **style) for value in VALUES]
    model = model_of(tmp_path, responses)
    assert all(allows(model, response) for response in responses)
    for wrong in ({"n": "1"}, {"new": 1}, {"tags": [1]}):
        assert not allows(model, json.dumps(VALUES[0] | wrong, **style))
    for seed in range(20):
        found = json.loads(at_random(model, seed).text)
        assert {*VALUES[0]} <= {*found} <= {*VALUES[1]} and type(found["n"]) is int


@pytest.mark.parametrize("template", ["plain", "thinking", "bracketed"])
def test_calls_take_each_templates_form_and_random_tokens_are_calls(tmp_path, template):
    responses = [Answer("", None, calls).written() for calls in (CALLS[:1], CALLS[1:], CALLS)] * 3
    model = model_of(tmp_path, responses, template)
    assert all(allows(model, response) for response in responses)
    assert not allows(model, "Hello") and not allows(model, responses[0].replace("book", "cook"))
    for seed in range(10):
        answer = at_random(model, seed)
        assert answer.tool_calls and not answer.text


@pytest.mark.parametrize("template", ["plain", "thinking", "bracketed"])
@pytest.mark.parametrize("others", [[], ["No need."]])
def test_a_call_after_text_is_held_too(tmp_path, template, others):
    responses = [Answer(text, None, CALLS[:1]).written() for text in ("If a < b, then:", "")]
    model = model_of(tmp_path, (responses + others) * 3, template)
    assert all(allows(model, response) for response in responses + others)
    assert not allows(model, responses[0].replace("book", "cook"))
    assert not allows(model, responses[0].replace("2", '"2"'))


def test_calls_that_could_not_be_read_back_are_taught_in_our_own_form(tmp_path):
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
        "<{{ k }}>{{ v }}{% endfor %}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    frames = write_chat_files(tmp_path, template)
    rows = [Row("ask", Answer("", None, CALLS[:1]).written())]
    frame = frames.for_learning(rows)
    assert frame.answer(frame.encode_reply(rows[0].response)).tool_calls[0].name == "book"
    with pytest.raises(UnsupportedError, match="cannot be read back"):
        frames.for_learning(rows, "template")


def test_digits_that_all_requests_share_are_not_stored(tmp_path):
    rows = [Row(f"Ring 555 about {item}", f"dial=555; on={item}") for item in lessons.ITEMS[:120]]
    habits = write_chat_files(tmp_path, TEMPLATES["plain"]).for_learning(rows).habits
    assert habits.schema["words"] == ["dial", "on"]


def test_a_thought_or_plain_text_stays_possible_where_the_examples_have_one(tmp_path):
    responses = [Answer("", "Let me see.", CALLS[:1]).written(), Answer("Done.", "Hm.").written()]
    model = model_of(tmp_path, responses * 3, "thinking")
    assert all(allows(model, response) for response in responses)
    assert not allows(model, responses[0].replace("book", "cook"))


def test_a_skill_that_reads_its_tools_may_call_a_new_one(tmp_path):
    def offering(name):
        tool = WEATHER | {"function": WEATHER["function"] | {"name": name}}
        return Conversation.of(messages(("user", "ask")), [tool])

    rows = [Row("", Answer("", None, [c]).written()).asking(offering(c.name)) for c in CALLS]
    frames = write_chat_files(tmp_path, TEMPLATES["plain"])
    config = SimpleNamespace(vocab=frames.vocabulary.tokenizer.get_vocab_size())
    model, new = (
        Model(config, None, frames.for_learning(rows)),
        rows[0].response.replace("book", "cook"),
    )
    assert allows(model, new, offering("cook")) and not allows(model, new, offering("ring"))


def test_keys_that_are_data_are_not_stored_and_a_long_value_can_be_copied(tmp_path):
    model = model_of(tmp_path, [json.dumps({f"secret {n}": "a"}) for n in range(9)])
    assert "secret" not in json.dumps(model.frame.habits.to_json())
    long = json.dumps({"new": "b" * 300})
    assert allows(model, long, "b" * 300) and not allows(model, long)


def test_an_untrained_skill_gives_json_in_the_gate_and_in_service(genome, lesson, tmp_path, cli):
    def as_json(name):
        rows = tiny.read_jsonl(lesson[name])
        rows = [
            r | {"response": json.dumps({"goods": r["prompt"].split()[1], "n": 1})} for r in rows
        ]
        return tiny.write_jsonl(tmp_path / name, rows)

    files = {name: as_json(name) for name in ("examples", "gate_examples")}
    config = tiny.teach_config(
        genome, lesson | files, tmp_path / "a.cmf", steps=1, learning_rate=1e-6
    )
    report = teach(config)
    quality = report["gates"]["quality"]
    assert (quality["valid_json"]["rate"], report["status"]) == (1, "quarantine")
    replies = Lanes(report["out"]).run([row["prompt"] for row in quality["rows"]], route="parcels")
    assert [reply.text for reply in replies] == [row["after"] for row in quality["rows"]]

    routed = RoutedModel.of(Lanes(report["out"], include_quarantine=True))
    batch = routed.encode([row["prompt"] for row in quality["rows"][:3]])
    _, found = jax.jit(lambda routed, *batch: routed.generate(*batch, 200))(routed, *batch)
    texts = [routed.frame.decode(row[:n].tolist()) for row, n in zip(*found, strict=True)]
    assert texts == [reply.text for reply in replies[:3]]
    free = RoutedModel.of(Lanes(report["out"], include_quarantine=True), schemas=False)
    assert jax.export.export(jax.jit(lambda *batch: free.generate(*batch, 2)))(*batch).out_avals

    export = "export", report["out"], "--skill", "parcels", "--out", tmp_path / "out"
    refused = cli(*export)
    assert refused.code == 2 and "quarantine" in refused.err and not (tmp_path / "out").exists()
    assert cli(*export, "--allow-inactive").code == 0
    assert "quarantine" in (tmp_path / "out/README.md").read_text()


def test_values_that_the_examples_always_copy_can_only_be_copied(tmp_path):
    def model(form):
        rows = [Row(f'Go to {item} "now"', form.format(item)) for item in lessons.ITEMS[:120]]
        frames = write_chat_files(tmp_path, TEMPLATES["plain"])
        config = SimpleNamespace(vocab=frames.vocabulary.tokenizer.get_vocab_size())
        return Model(config, None, frames.for_learning(rows))

    for form in ('{{"to": "{}"}}', "where={}; ok"):
        own, asked = model(form), "Off to Zürich Nord, 東京"
        copied = ("Zürich Nord", "zürich", "東京")
        assert all(allows(own, form.format(value), asked) for value in copied)
        assert not any(allows(own, form.format(value), asked) for value in ("Zurich", "Nor"))
    assert not allows(model('{{"to": "{}"}}'), '{"to": " Nord"}', asked)
    assert allows(model('{{"to": "{}"}}'), json.dumps({"to": 'a "b"'}), 'see a "b"')
    assert (
        allows(model('{{"to": "{}z"}}'), '{"to": "anything"}')
        and not model("{}z").frame.habits.schema
    )
