"""Nothing that could be part of an example is lost in silence, and no answer enters a prompt."""

import json

import pytest

from cmfjax.data import Columns, Conversation, read_examples, read_prompts
from cmfjax.data.reader import read
from cmfjax.errors import InputError
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("error")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(role, value):
    return {"from": role, "value": value}


ASK, REPLY = said("user", "Is it far?"), said("assistant", "A mile.")
EARLIER = [said("system", "Be brief"), said("user", "Hi"), said("assistant", "Hello")]
CALL = {"name": "route", "arguments": {"stops": 2}}
WRITTEN_CALL = '<tool_call>\n{"name": "route", "arguments": {"stops": 2}}\n</tool_call>'
TOOLS = [{"name": "route"}]


@pytest.fixture
def file(tmp_path):
    return lambda *rows: tiny.write_jsonl(tmp_path / "a.jsonl", rows)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [*EARLIER, ASK], "completion": [REPLY]},
        {"prompt": [*EARLIER, ASK], "completion": " A mile.\n"},
        {"prompt": [*EARLIER, ASK], "completion": [REPLY], "label": True},
        {"prompt": [*EARLIER, ASK], "chosen": [REPLY]},
        {"chosen": [*EARLIER, ASK, REPLY]},
        {"prompt": "Is it far?", "chosen": [*EARLIER, ASK, REPLY]},
        {"prompt": "Is it far?", "prompt_id": "f00", "messages": [*EARLIER, ASK, REPLY]},
        {"conversation": [*EARLIER, ASK, REPLY | {"weight": 1, "refusal": None}]},
        {"messages": json.dumps([*EARLIER, ASK, REPLY])},
        {"input": {"messages": [*EARLIER, ASK]}, "preferred_output": [REPLY]},
        {
            "system": "Be brief",
            "conversations": [
                shared("human", "Hi"),
                shared("gpt", "Hello"),
                shared("human", "Is it far?"),
            ],
            "chosen": shared("gpt", "A mile."),
        },
        {
            "system_prompt": "Be brief",
            "history": [["Hi", "Hello"]],
            "instruction": "Is it far?",
            "input": "",
            "output": "A mile.",
        },
    ],
)
def test_one_conversation_in_each_programs_shape(file, record):
    [example], [prompt] = read_examples(file(record)), read_prompts(file(record))
    assert example.request == Conversation.of([*EARLIER, ASK])
    assert (example.response, prompt.prompt, prompt.response) == ("A mile.", "Is it far?", None)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, said("assistant", None, tool_calls=[{"function": CALL}])]},
        {"messages": [ASK, said("assistant", None, function_call=CALL)]},
        {
            "conversations": [
                shared("human", "Is it far?"),
                shared("function_call", json.dumps(CALL)),
            ]
        },
        {"prompt": "Is it far?", "tool_calls": [CALL]},
        {"Request": "Is it far?", "Tool_Call": json.dumps(CALL)},
        {"Request": "Is it far?", "Tool call": json.dumps(CALL)},
    ],
)
def test_one_tool_call_in_each_programs_shape(file, record):
    [row] = read_examples(file(record | {"functions": json.dumps(TOOLS)}))
    assert (row.request, row.response) == (Conversation.of([ASK], TOOLS), WRITTEN_CALL)


def test_a_reply_keeps_both_its_text_and_its_call(file):
    [row] = read_examples(file({"messages": [ASK, said("assistant", "Wait", function_call=CALL)]}))
    assert row.response == f"Wait\n{WRITTEN_CALL}"


@pytest.mark.parametrize("name", ["system", "system_prompt", "System Prompt"])
def test_a_column_gives_the_system_prompt(file, name):
    [row] = read_examples(file({name: "Be brief", "question": "Is it far?", "response": "No"}))
    assert row.request == Conversation.of([EARLIER[0], ASK])


def test_llama_factorys_observation_is_a_tools_result(file):
    turns = {
        "human": "Is it far?",
        "function_call": json.dumps(CALL),
        "observation": "1",
        "gpt": "No",
    }
    [row] = read_examples(file({"conversations": [shared(*turn) for turn in turns.items()]}))
    wanted = [ASK, said("assistant", None, tool_calls=[CALL]), said("tool", "1")]
    assert (row.request, row.response) == (Conversation.of(wanted), "No")


@pytest.mark.parametrize(
    "value",
    [
        {"size": 2, "für": [1.5, None, "3"]},
        ["a", "b"],
        [],
        {"role": "cook"},
        {"from": "Oslo", "value": 3},
    ],
)
def test_a_json_value_is_taught_as_its_text(file, value):
    [row] = read_examples(file({"prompt": "a", "response": value}))
    assert row.response == json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(
    ("written", "taught"),
    [
        ("    a = 1\n    return a\n", "    a = 1\n    return a"),
        ("\n\n\treturn a", "\treturn a"),
        ("  - a\n  - b", "  - a\n  - b"),
        (" One.\nTwo.", "One.\nTwo."),
        ("  yes ", "yes"),
    ],
)
def test_an_indent_is_kept_and_padding_is_not(file, written, taught):
    rows = {"prompt": "a", "completion": written}, {"messages": [ASK, said("assistant", written)]}
    assert [row.response for row in read_examples(file(*rows))] == [taught] * 2


def test_the_parts_of_a_prompt_stay_apart(file):
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    rows = file({"prompt": "Sort this", "input": "my card"}, {"messages": [said("user", parts)]})
    assert [row.prompt for row in read_prompts(rows)] == ["Sort this\n\nmy card", "One.\nTwo."]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"instruction": "Sort this", "text": "my card", "label": "lost"}, "text"),
        ({"question": "Which?", "Choices": ["a", "b"], "answer": "a"}, "Choices"),
        ({"prompt": "Why?", "response": "a", "history": "We met"}, "history"),
        ({"prompt": "Why?", "response": "a", "messages": [ASK]}, "messages"),
        ({"messages": [*EARLIER, ASK, REPLY], "system": "Be long"}, "system"),
        ({"messages": [ASK | {"images": ["a.png"]}, REPLY]}, "messages.images"),
    ],
)
def test_what_is_not_read_is_named(file, record, name):
    path = file({"prompt": "a", "response": "b"}, record)
    for reader in (read_examples, read_prompts):
        with pytest.warns(UserWarning, match=rf"not read: '{name}' \(line 2\)"):
            reader(path)


def test_counters_are_unused_but_get_no_warning(file):
    record = {"id": "a1", "prompt": "a", "response": "b", "score": 0.5, "notes": ""}
    assert read(file(record), Columns(), answered=True).unused == ["id", "score"]


def test_columns_can_be_joined(file):
    path = file({"Subject": "Card", "Body": "It is lost", "a+b": "c", "label": "lost"})
    assert read_examples(path, Columns("subject + body"))[0].prompt == "Card\n\nIt is lost"
    assert read_examples(path, Columns("a+b"))[0].prompt == "c"
    with pytest.raises(InputError, match="no column 'boy'"):
        read_examples(path, Columns("subject+boy"))


@pytest.mark.parametrize("end", ["", "</s>\n"])
def test_a_column_that_holds_the_whole_example_is_not_guessed_to_be_the_prompt(file, end):
    record = {"instruction": "Add", "input": "1, 2", "output": "three"}
    whole = f"### Task: Add\n1, 2\n### Reply: three{end}"
    for reader in (read_examples, read_prompts):
        with pytest.raises(
            InputError, match=r"answer away; pass --prompt-column instruction\+input"
        ):
            reader(file(record | {"prompt": whole}))
    [row] = read_examples(file(record | {"prompt": whole}), Columns("instruction+input"))
    assert row.prompt == "Add\n\n1, 2"
    with pytest.raises(InputError, match='"text" holds "input"'):
        read_examples(file({"input": "1, 2", "output": "three", "text": whole}))


def test_a_prompt_may_list_the_labels(file):
    rows = [{"text": "Fine", "prompt": "Fine: good or bad", "label": x} for x in ("good", "bad")]
    with pytest.warns(UserWarning, match="'text'"):
        assert len(read_examples(file(*rows))) == 2


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completion": "b", "label": False},
        {"messages": [ASK, REPLY], "label": False},
        {"instruction": "a", "output": "b", "kto_tag": False},
        {"messages": [ASK, REPLY | {"weight": 0}]},
    ],
)
def test_a_reply_that_is_marked_as_bad_is_not_taught(file, record):
    with pytest.raises(InputError, match="line 1: its reply is marked as one not to learn"):
        read_examples(file(record))


def test_false_can_still_be_a_label(file):
    assert read_examples(file({"messages": [ASK], "label": False}))[0].response == "false"
