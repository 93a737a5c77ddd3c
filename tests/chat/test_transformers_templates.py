"""Prompts and replies, token for token against transformers' `apply_chat_template`."""

import pytest

from cmfjax.data import Conversation
from cmfjax.data.answers import Answer
from cmfjax.data.messages import detailed, parse_messages
from cmfjax.model import load
from tests.support import peers
from tests.support.templates import TEMPLATES, WEATHER, call, messages, write_chat_files

pytestmark = pytest.mark.transformers
ASK = messages(("user", " Is <table> or <think> a tag? 猫\n"))
CHAT = (
    messages(("system", "Be brief. "), ("user", "hi"), ("assistant", "<think>a</think> ok")) + ASK
)
CALLING = {"role": "assistant", "content": "", "tool_calls": [call(call_id="call00000")]}
RESULT = {"role": "tool", "content": '{"high": 20}', "tool_call_id": "call00000"}
ARGUMENTS = [{}, {"enable_thinking": False}, {"enable_thinking": True, "mood": "bold"}]


@pytest.fixture(
    params=[(t, k) for t in TEMPLATES for k in ("bytes", "metaspace", "prepend")], ids=str
)
def both(request, tmp_path):
    """Our frame, and a function that gives transformers' ids."""
    import transformers

    template, kind = request.param
    frame = write_chat_files(tmp_path, TEMPLATES[template], kind).named()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)

    def theirs(chat, prompting, **arguments):
        return tokenizer.apply_chat_template(
            chat, add_generation_prompt=prompting, return_dict=False, **arguments
        )

    return frame, theirs


def test_prompts(both):
    frame, theirs = both
    cases = [(ASK, None), (CHAT[:1] + ASK, None), (CHAT, None)]
    if frame.dialect.shows_tools:
        cases += [(ASK, [WEATHER]), ([*CHAT, CALLING, RESULT], [WEATHER])]
    for chat, tools in cases:
        for arguments in ARGUMENTS:
            ours = frame.encode_prompt(Conversation.of(chat, tools, arguments))
            assert ours == theirs(chat, True, tools=tools, **arguments)


def test_replies(both):
    frame, theirs = both
    replies = messages(("assistant", "yes, a <table> is 猫"), ("assistant", "The end."))
    if frame.dialect.shows_calls:
        replies += [CALLING, CALLING | {"tool_calls": [call(), call("Oslo")]}]
    if "reasoning_content" in frame.dialect.template.source:
        replies.append({"role": "assistant", "content": "no", "reasoning_content": "Hm.\nWell."})
    for reply in replies:
        parsed = detailed(*parse_messages([reply]))
        wanted = Answer(parsed.content, parsed.thinking or None, parsed.tool_calls)
        framed = frame.with_defaults(enable_thinking=bool(parsed.thinking))
        generated = framed.encode_reply(wanted.written())
        ours, whole = (
            framed.encode_prompt(Conversation.of(CHAT)) + generated,
            theirs([*CHAT, reply], False),
        )
        assert ours == whole[: len(ours)]
        assert not frame.decode(whole[len(ours) :]).strip()
        read = framed.answer(generated, Conversation.of(CHAT, [WEATHER]))
        # SentencePiece itself puts a space after an added token.
        assert read.written().split() == wanted.written().split()


@pytest.mark.hub
def test_smollm2_is_framed_as_transformers_frames_it(smollm2):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(peers.SMOLLM2)
    for chat in (ASK, CHAT):
        theirs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert load(smollm2).frame.encode_prompt(Conversation.of(chat)) == theirs
