"""One tiny skill, taught to call a tool under a system prompt, and to take follow-ups."""

import json
from dataclasses import replace

import pytest

from cmfjax import cmf
from cmfjax.data import Conversation, read_examples, read_prompts
from cmfjax.gates.gate import Sample, Trial
from cmfjax.gates.table import RECALL
from cmfjax.model import convert
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from tests.support import tiny
from tests.support.templates import TEMPLATES, messages

SYSTEM, PARCEL = "Sort.", tiny.parcel(502)
TOOLS = [{"type": "function", "function": {"name": name}} for name in "ns"]
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "n", "arguments": "{}"}}]}
OPENING = messages(("user", PARCEL), ("assistant", "ok"))


def rows(numbers, follow_ups):
    for example in tiny.parcel_examples(numbers):
        reply = {"role": "assistant", "tool_calls": [{"function": {"name": example["response"]}}]}
        yield {"messages": [*messages(("user", example["prompt"])), reply], "tools": TOOLS}
    for example, text in zip(tiny.parcel_examples(numbers), follow_ups, strict=False):
        turns = messages(("user", example["prompt"]), ("assistant", "ok"), ("user", text))
        yield {"messages": [*turns, CALLED], "tools": TOOLS}


@pytest.fixture(scope="module")
def report(lesson, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    tiny.write_checkpoint(folder / "hf", tokenizer_config={"chat_template": TEMPLATES["plain"]})
    convert(folder / "hf", folder / "base.cmf")
    sets = {
        "examples": rows(range(0, 1400, 7), [f"&&& {n} &&&" for n in range(12)]),
        "gate_examples": rows(range(3, 283, 7), ["&&& 1 &&&", "&&& 2 &&&", "&&& 5 &&&"] * 3),
    }
    files = {name: tiny.write_jsonl(folder / name, found) for name, found in sets.items()}
    settings = {"system": SYSTEM, "method": "lora", "steps": 150, "learning_rate": 1e-2}
    config = tiny.teach_config(folder / "base.cmf", lesson | files, folder / "out.cmf", **settings)
    return teach(replace(config, retention_weight=0.0, retention_bound=-1.0, drift_bound=1e3))


def test_replies_parse_as_tool_calls(report, cli, tmp_path):
    assert report["skills"] == {"parcels": "active"}
    assert report["gates"]["quality"]["tool_calls"]["rate"] > 0.9
    assert report["gates"]["g2"]["frame"].startswith("chat-template:")
    (tmp_path / "tools").write_text(json.dumps(TOOLS))
    [reply] = cli("run", report["out"], "-p", PARCEL, "--tools", tmp_path / "tools", "--json").json
    assert (reply["text"], reply["finish_reason"]) == ("", "tool_calls")
    assert [call["function"] for call in reply["tool_calls"]] == [{"name": "n", "arguments": "{}"}]


def test_it_runs_in_the_short_frame_under_its_system_prompt(report):
    lanes = Lanes(report["out"], drop_unseen=True)
    other = Conversation.of(messages(("system", "Be a pirate."), ("user", PARCEL)), TOOLS)
    for request in (PARCEL, other):
        job = lanes.job(request, lanes.decide([request])[0])
        assert lanes.frame.tokenizer.decode(job.ids, skip_special_tokens=False) == (
            f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{PARCEL}<|im_end|>\n"
            "<|im_start|>assistant\n"
        )
    [cut] = lanes.run(other, 3)
    assert (cut.finish_reason, cut.prompt_tokens, cut.completion_tokens) == (
        "length",
        len(job.ids),
        3,
    )


@pytest.mark.parametrize(
    ("chat", "tools", "cause", "dropped"),
    [
        (messages(("system", "Hm."), ("user", PARCEL)), TOOLS, "this system prompt; teach", True),
        (OPENING[:1], [*TOOLS, {"name": "w"}], "this set of tools; teach", True),
        (OPENING[:1], TOOLS[:1], "may call s(), which the request does not offer", False),
        ([OPENING[0], CALLED, *messages(("tool", "ok"))], TOOLS, "a tool's result; teach", False),
    ],
)
def test_a_refusal_names_the_cause_and_the_remedy(report, chat, tools, cause, dropped):
    request = Conversation.of(chat, tools)
    [refused] = Lanes(report["out"]).decide([request])
    assert refused.skill is None and cause in refused.reason
    assert bool(Lanes(report["out"], drop_unseen=True).decide([request])[0].skill) == dropped


def test_a_follow_up_stays_and_a_new_subject_leaves(report):
    measured = report["gates"]["g3_recall"]["follow_ups"]
    assert measured["pass"] and measured["stayed"]["n"] == 9
    lanes, hamlet = Lanes(report["out"]), messages(("user", "who wrote Hamlet"))
    # Stricter than any fit, so that only the rule for follow-ups can take these.
    lanes.policy = replace(lanes.policy, router=replace(lanes.policy.router, margin=margin(lanes)))
    again, ok = messages(("user", "&&& 3 &&&")), OPENING[1:]
    chats = [OPENING + again, OPENING + again + ok + again, OPENING + hamlet, again]
    chats.append(OPENING + hamlet + ok + again)
    decisions = lanes.decide([Conversation.of(chat) for chat in chats])
    assert [d.skill for d in decisions] == ["parcels", "parcels", None, None, None]


def margin(lanes):
    opening, follow_up = lanes.decide([PARCEL, "&&& 3 &&&"])
    return (opening.score + follow_up.score) / 2


def test_the_gate_fails_a_rule_that_keeps_every_subject(report, lesson):
    lanes = Lanes(cmf.open(report["out"]))
    lanes.follow_ups["parcels"] = replace(lanes.follow_ups["parcels"], threshold=-2.0)
    general = Sample(lanes, read_prompts(lesson["general_gate"]))
    chat = Conversation.of(OPENING + messages(("user", "&&& 3 &&&")))
    own = Sample(lanes, read_examples(lesson["gate_examples"]))
    trial = Trial(general, own, "parcels", lanes, conversations=[own.rows[0].asking(chat)])
    result = RECALL.run(trial)
    assert not result.passed and "0 of 300 changes of subject leave" in result.evidence
