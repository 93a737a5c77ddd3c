"""Thinking and tool calls, from a file's rows to a reply's parts."""

import json
from types import SimpleNamespace

import pytest

from cmfjax.data import Conversation, Row, read_examples
from cmfjax.data.answers import Answer, read_response
from cmfjax.data.messages import ToolCall
from cmfjax.devices import ONE_DEVICE
from cmfjax.errors import InputError
from cmfjax.gates.checks import answers
from cmfjax.gates.checks.scorers import ExactMatch, choose_scorer
from cmfjax.model import Model
from cmfjax.routing import Lanes
from tests.support import tiny
from tests.support.templates import TEMPLATES, WEATHER, call, messages, write_chat_files


def test_rows_keep_calls_numbers_and_thinking(tmp_path):
    reply = {"role": "assistant", "content": "Hm", "reasoning_content": "Why?"}
    ask, older = messages(("user", "hi")), {"function_call": call()["function"]}
    rows = [
        {"messages": [*ask, reply | {"tool_calls": [call()]}], "tools": [WEATHER]},
        {"prompt": ask, "completion": [reply | older], "functions": [WEATHER["function"]]},
    ]
    for row in read_examples(tiny.write_jsonl(tmp_path / "rows", rows)):
        called = ToolCall("get_weather", '{"days": 2, "city": "Zürich"}')
        assert read_response(row.response) == Answer("Hm", "Why?", (called,))
        assert [*map(json.loads, row.request.tools)] == [WEATHER]


def test_a_template_with_no_tools_gets_ours(tmp_path):
    frame = write_chat_files(tmp_path, TEMPLATES["plain"]).named()
    calling = {"role": "assistant", "content": None, "tool_calls": [call("Oslo")]}
    chat = [*messages(("user", "hi")), calling, *messages(("tool", "20"))]
    text = frame.decode(frame.encode_prompt(Conversation.of(chat, [WEATHER])))
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in text
    assert '"arguments": {"days": 2, "city": "Oslo"}}\n</tool_call>' in text
    assert "user\n<tool_response>\n20\n</tool_response>" in text


def test_calls_are_scored_by_value_and_text_is_no_call():
    row = Row("?", Answer("", None, (ToolCall("f", '{"a": 1, "b": 2}'),)).written())
    written = [Answer("", None, (ToolCall("f", a),)).written() for a in ('{"b": 2, "a": 1}', "{}")]
    found = [*written, '{"name": "f", "arguments": {"a": 1, "b": 2}}']
    assert [choose_scorer("auto", [row]).score(text, row) for text in found] == [1, 0, 0]


def test_thinking_is_off_for_learning_unless_the_rows_think(tmp_path):
    frames = write_chat_files(tmp_path, TEMPLATES["thinking"])
    plain, thinking = Row("?", "k"), Row("?", "<think>\na\n</think>\n\nk")
    assert frames.for_learning([plain]).contract == "cmf-im-v1"
    adopted, thinker = frames.for_learning([plain], adopted=True), frames.for_learning([thinking])
    assert adopted.decode(adopted.encode_prompt("?")).endswith("</think>\n\n")
    assert thinker.decode(thinker.encode_prompt("?")).endswith("assistant\n")
    assert thinker.answer(thinker.encode_reply(thinking.response)) == Answer("k", "a")


def test_the_gate_reads_the_answer_after_a_think_block(tmp_path, monkeypatch):
    frame = write_chat_files(tmp_path, TEMPLATES["thinking"]).classic
    said = frame.encode("<think>\n\n</think>\n\nk<|im_end|>")
    monkeypatch.setattr(
        answers.generation, "replies", lambda _, rows, *__: [said[: r.max_tokens] for r in rows]
    )
    model = Model(SimpleNamespace(max_positions=512, vocab=10**6, layout=ONE_DEVICE), None, frame)
    assert answers.answer_all(model, [Row("?", "k")], ExactMatch(), None) == [("k", True)]


def test_without_a_limit_a_reply_takes_the_room_left(genome):
    lanes = Lanes(genome)
    prompt = "~" * (508 - len(lanes.frame.encode_prompt("")))
    [reply] = lanes.run(prompt)
    assert (reply.prompt_tokens, reply.completion_tokens) == (508, 4)
    with pytest.raises(InputError, match="asks for 5 more"):
        lanes.run(prompt, 5)
