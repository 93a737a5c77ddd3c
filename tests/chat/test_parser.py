"""Each family's thinking and calls are read back, however a reply is cut into pieces."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmfjax.data import Conversation, Row
from cmfjax.data.answers import Answer
from cmfjax.data.messages import ToolCall, json_text
from cmfjax.engine.schemas import Constraint, Voice
from cmfjax.errors import UnsupportedError
from cmfjax.model.chat.demands import Demands
from cmfjax.model.chat.reading import THINK_TAGS, Parser, Reader
from tests.support.templates import NOTATIONS, messages, notation_frames

CALL = '{"name": "f", "arguments": {"a": [1, "}"]}}'
PARSED = (ToolCall("f", '{"a": [1, "}"]}'),)
PLAIN = Reader(THINK_TAGS[0], tools=["f"])
PROPERTIES = {
    "code": {"type": "string", "maxLength": 24},
    "count": {"type": "integer", "minimum": 0, "maximum": 9},
    "fast": {"type": "boolean"},
    "place": {"$ref": "#/$defs/place"},
    "size": {"enum": ["big", "small"]},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 3},
}
PLACE = {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False}
SCHEMA = {"properties": PROPERTIES, "required": ["code", "size"], "$defs": {"place": PLACE}}
ASKED = Conversation.of(
    messages(("user", "?")), [{"name": "f", "parameters": SCHEMA}, {"name": "g"}]
)
ARGUMENTS = [
    {"code": "007", "count": 7, "fast": True, "place": {"x": False}, "size": "big", "tags": ["a"]},
    {"code": 'a, b: "{c}" (é\n', "size": "small"},
    {"code": "true", "size": "big", "tags": []},
]
CALLS = (*(ToolCall("f", json_text(own)) for own in ARGUMENTS), ToolCall("g", "{}"))


def in_pieces(reader, pieces):
    parser = Parser(reader)
    sent = [own for piece in pieces for own in parser.feed(piece)] + parser.feed("", final=True)
    assert "".join(piece.text for piece in sent if piece.kind == "text") == parser.answer.text
    return parser.answer


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("<think>\na < b\n</think>\n\nYes [1].", Answer("Yes [1].", "a < b")),
        ("<think>never closed </", Answer("", "never closed </")),
        ("<b>no thinking</b>", Answer("<b>no thinking</b>")),
        (f"One moment.\n<tool_call>\n{CALL}\n</tool_call>", Answer("One moment.", None, PARSED)),
        (f"<b>Now</b>{CALL} <i>done", Answer("<b>Now</b>\n<i>done", None, PARSED)),
        (f"[TOOL_CALLS][{CALL}, {CALL}]", Answer("", None, PARSED * 2)),
        (f"```json\n{CALL}\n```", Answer("", None, PARSED)),
        (CALL.replace("arguments", "parameters"), Answer("", None, PARSED)),
        (CALL.replace('"f"', '"g"'), Answer(CALL.replace('"f"', '"g"'))),
        (f"<tool_call>{CALL[:-1]}", Answer(f"<tool_call>{CALL[:-1]}")),
        (f"<think>{CALL}</think>No.", Answer("No.", CALL)),
    ],
)
def test_a_reply_is_read_alike_whole_and_streamed(text, wanted):
    assert PLAIN.read(text) == in_pieces(PLAIN, text) == wanted
    assert Reader().read(text) == Answer(text)


def test_a_stop_acts_on_the_text_alone_and_one_call_ends_the_reply():
    reader = replace(PLAIN, stops=("1", "\nSeen:"))
    text = f"<think>1</think>So {CALL}\nSeen: {CALL}"
    assert reader.read(text) == in_pieces(reader, text) == Answer("So", "1", PARSED)
    assert reader.read("a1" + CALL) == Answer("a")
    assert replace(PLAIN, one_call=True).read(f"{CALL} and {CALL}") == Answer("", None, PARSED)


def test_text_with_brackets_is_not_held_back_to_the_end():
    sent = Parser(PLAIN).feed('See [1], <b> and {"a": 2} here')
    assert "".join(piece.text for piece in sent) == 'See [1], <b> and {"a": 2} here'


@pytest.fixture(scope="module", params=NOTATIONS)
def frames(request, tmp_path_factory):
    return notation_frames(tmp_path_factory.mktemp("notation"), request.param)


def written(frame, answer):
    return frame.decode(frame.encode_reply(answer.written()))


def test_what_is_taught_is_read_back(frames):
    frame = frames.named()
    answers = [Answer("", None, CALLS), Answer("So.", "Why?", CALLS[:1]), Answer("f(code=1)", "Hm")]
    for answer in answers:
        assert frame.reader(ASKED).read(written(frame, answer)) == answer
    opening = frame.think_tags.opening
    assert written(frame, answer).startswith(opening)
    assert (opening == "<think>") == ("{#" not in frame.dialect.template.source)


def test_a_call_that_would_be_misread_is_taught_in_another_frame_or_refused(tmp_path):
    frames, call = notation_frames(tmp_path, "lfm2"), ToolCall("f", '{"code": "it\'s"}')
    rows = [Row("", Answer("", None, (call,)).written(), line=7).asking(ASKED)]
    assert frames.for_learning(rows).contract == "cmf-im-v1"
    with pytest.raises(UnsupportedError, match="line 7 in a form that cannot be read back"):
        frames.for_learning(rows, "template")


@settings(max_examples=300, deadline=None)
@given(data=st.data())
def test_no_cut_changes_a_reply_and_no_text_is_lost(frames, data):
    frame = frames.named()
    whole = written(frame, Answer("", None, CALLS[2:]))
    tags = [*frame.think_tags[:2], CALL, whole, *re.findall(r"<[^<>]*>|\w+|.", whole, re.S)]
    fragments = st.sampled_from([*tags, *" \n[]{}(),\"'`", "```json", "word", "END"])
    parts = data.draw(st.lists(fragments | st.just("word") | st.just(whole), max_size=14))
    text, free = "".join(parts), frame.reader(ASKED)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    for reader in (free, replace(free, stops=("END", "dw", "ordwo"), one_call=True, trailer=" ]")):
        assert reader.read(text) == in_pieces(reader, pieces) == in_pieces(reader, text)
    answer = free.read(text)
    assert answer.written().count("word") == text.count("word")
    if not (answer.tool_calls or free.parsed(text).has_thought):
        assert answer.text == text


def voice(frame):
    return Voice(SimpleNamespace(vocab=frame.tokenizer.get_vocab_size()), frame)


def allows(frame, answer, demands):
    constraint = Constraint.of(voice(frame), ASKED, demands)
    ids = frame.encode_reply(answer.written())
    return all(constraint.allowed()[token] and not constraint.consume(token) for token in ids)


def at_random(frame, demands, seed):
    """It leans to closing what is open, and never thinks, so that it ends soon."""
    constraint, rng = Constraint.of(voice(frame), ASKED, demands), np.random.default_rng(seed)
    weights, ids = np.ones(frame.tokenizer.get_vocab_size()), []
    weights[[*frame.stop_ids, *frame.encode("]})")]] = 300
    while not ids or ids[-1] not in frame.stop_ids:
        allowed = constraint.allowed() * weights
        ids.append(int(rng.choice(len(allowed), p=allowed / allowed.sum())))
        constraint.consume(ids[-1])
        if frame.decode(ids).startswith(frame.think_tags.opening):
            return None
    return frame.answer(ids, ASKED)


def test_a_forced_call_is_in_the_familys_own_form_and_a_schema_binds_only_text(frames):
    frame, forced = frames.named(), Demands(calls="required")
    assert allows(frame, Answer("", "Hm", CALLS), forced)
    assert not allows(frame, Answer("No."), forced)
    assert not allows(frame, Answer("", None, CALLS[:1]), replace(forced, tool="g"))
    assert not allows(frame, Answer("", None, (ToolCall("f", '{"code": "1"}'),)), forced)
    either = Demands({"type": "object", "properties": {"n": {"type": "integer"}}})
    assert allows(frame, Answer("", None, CALLS[:1]), either)
    assert allows(frame, Answer('{"n": 1}', "Hm"), either)
    assert not allows(frame, Answer('{"n": "1"}'), either)
    found = [at_random(frame, replace(forced, tool="f"), seed) for seed in range(24)]
    assert sum(answer is not None for answer in found) > 5
    for answer in filter(None, found):
        [call] = answer.tool_calls
        arguments = json.loads(call.arguments)
        assert isinstance(arguments["code"], str) and arguments["size"] in ("big", "small")


def test_a_skill_learns_calls_in_the_familys_own_form_under_their_schema(frames):
    answers = [Answer("", None, (call,)) for call in CALLS] * 3
    frame = frames.for_learning([Row("", a.written()).asking(ASKED) for a in answers])
    assert frame.contract.startswith("chat-template")
    assert all(allows(frame, answer, Demands()) for answer in answers)
    assert frame.answer(frame.encode_reply(answers[0].written())) == answers[0]
    assert all(at_random(frame, Demands(), seed).tool_calls for seed in range(10))
