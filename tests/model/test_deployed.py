"""An export runs elsewhere as it was gated: its prompts, its tokenizer, and its replies."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax

from cmfjax.data import Conversation, Row
from cmfjax.data.answers import with_calls
from cmfjax.data.messages import ToolCall
from cmfjax.engine.generation import greedy_logits
from cmfjax.exporting.template import standalone_template
from cmfjax.model import convert, export, load
from cmfjax.model.chat.template import Template
from tests.support import peers, tiny
from tests.support.families import add_random_skill, saved
from tests.support.templates import TEMPLATES, WEATHER, call, messages, write_chat_files
from tools.checks.exports import UNROUNDED
from tools.support.servers import PEERS, llama_server

SYSTEM = "Dis\u00a0: 'oui'\u202f?\n\\"
CALLING = {"role": "assistant", "content": "So", "tool_calls": [call(), call("Oslo", "abcdef124")]}
CHAT = [*messages(("user", "hi")), CALLING, *messages(("tool", "20"), ("tool", "9"))]


def skill_frame(frames, name, by_heart):
    offers = [[WEATHER], [WEATHER] if by_heart else [WEATHER, {"name": "other"}]]
    chat, reply = messages(("system", SYSTEM), ("user", "?")), ToolCall("get_weather", "{}")
    rows = [Row("", with_calls("", [reply])).asking(Conversation.of(chat, own)) for own in offers]
    return frames.for_learning(rows, name)


@pytest.mark.parametrize("by_heart", [False, True])
@pytest.mark.parametrize("name", ["cmf-im-v1", *TEMPLATES])
def test_the_exported_template_writes_the_prompts_that_the_skill_learned(tmp_path, name, by_heart):
    frames = write_chat_files(tmp_path, TEMPLATES.get(name, TEMPLATES["plain"]))
    frame = skill_frame(frames, "template" if name in TEMPLATES else name, by_heart)
    own = frame.dialect.template
    variables = {key: value for key, value in own.variables.items() if key.endswith("_token")}
    exported = Template(standalone_template(frame, own.source), variables, own.clock)
    for chat in (CHAT[:1], CHAT):
        ids = frame.encode_prompt(Conversation.of(chat, [WEATHER]))
        assert exported.render(chat, True, [WEATHER]) == frame.vocabulary.decode(ids)


def test_a_sentencepiece_file_is_kept_for_exports(tmp_path):
    (tiny.write_checkpoint(tmp_path / "m") / "tokenizer.model").write_bytes(b"\0pieces")
    convert(tmp_path / "m", tmp_path / "m.cmf", "q8")
    export(tmp_path / "m.cmf", tmp_path / "back")
    assert (tmp_path / "back/tokenizer.model").read_bytes() == b"\0pieces"


@pytest.fixture
def llama():
    peers.require((PEERS / "llama/bin/llama-server").exists(), "llama.cpp is not installed")
    return lambda *arguments: llama_server(PEERS, *arguments, "--ctx-size", 1024, "--parallel", 1)


@pytest.mark.llama
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid"]
)
def test_llama_cpp_gives_a_merged_skills_odds(tmp_path, llama, family):
    saved(tmp_path, family, sliding_window=None, head_dim=8)
    convert(tmp_path, path := tmp_path / "m.cmf")
    add_random_skill(path)
    export(path, tmp_path / "out", "random", general=["hi"], format="gguf", allow_inactive=True)
    skill, text = load(path, "random"), tiny.parcel(1)
    ids = skill.frame.encode_prompt(text)
    with llama(tmp_path / "out/model.gguf", *UNROUNDED) as server:
        framed = json.loads(server.fetch("/apply-template", {"messages": messages(("user", text))}))
        ids_there = json.loads(server.fetch("/tokenize", {"content": framed["prompt"]}))["tokens"]
        asked = {"n_predict": 1, "n_probs": 20, "temperature": 0, "logit_bias": [["a", 99]]}
        [first] = json.loads(server.fetch("/completion", framed | asked))[
            "completion_probabilities"
        ]
    found = {token["id"]: token["logprob"] for token in first["top_logprobs"]}
    gaps = [
        np.abs(log_softmax(logits[0])[[*found]] - [*found.values()]).max()
        for model in (skill, load(path))
        for _, logits in greedy_logits(model, [ids], 0)
    ]
    assert ids_there == ids and gaps[0] < 2e-3 < gaps[1] / 10


@pytest.mark.llama
def test_llama_cpp_writes_the_tools_and_the_system_prompt_that_were_learned(
    genome, tmp_path, llama
):
    frame = skill_frame(write_chat_files(tmp_path, TEMPLATES["plain"]), "cmf-im-v1", False)
    (tmp_path / "own.jinja").write_text(standalone_template(frame, frame.dialect.template.source))
    export(genome, tmp_path / "out", format="gguf")
    with llama(
        tmp_path / "out/model.gguf", "--chat-template-file", tmp_path / "own.jinja"
    ) as server:
        framed = json.loads(server.fetch("/apply-template", {"messages": CHAT, "tools": [WEATHER]}))
    ids = frame.encode_prompt(Conversation.of(CHAT, [WEATHER]))
    assert framed == {"prompt": frame.vocabulary.decode(ids)}
