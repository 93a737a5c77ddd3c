"""What OpenAI's client and an agent framework expect, through whole tool loops."""

import asyncio
import json
import math

import numpy as np
import openai
import pytest
from scipy.special import log_softmax

from cmfjax.model import Sampling, forward, load
from cmfjax.routing import Lanes
from tests.support import scripted, tiny
from tests.support.serving import ask, said, serving
from tests.support.templates import messages

ROOM = {"type": "object", "properties": {"room": {"enum": ["hall", "attic"]}}, "required": ["room"]}
ROOM |= {"additionalProperties": False}
LAMP, FAN = ({"name": name, "parameters": ROOM} for name in ("lamp", "fan"))
TOOLS = [{"type": "function", "function": tool} for tool in (LAMP, FAN)]
HALL, ATTIC = ('{"room": "hall"}', '{"room": "attic"}')
CALLS = [f'<tool_call>{{"name": "lamp", "arguments": {own}}}</tool_call>' for own in (HALL, ATTIC)]
SCRIPTS = {
    "<|im_start|>": [*CALLS, "\nSeen:", " light"],
    "#": ["Both", " are lit."],
    ">": ["Let me see.", "</think>", HALL],
}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


def calls_of(reply):
    calls = reply.choices[0].message.tool_calls or ()
    return [(call.function.name, call.function.arguments) for call in calls]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    path = scripted.write(tmp_path_factory.mktemp("scripted") / "m", SCRIPTS)
    with serving(path, max_context=500) as client:
        yield client


def test_a_stop_a_schema_or_a_limit_of_one_keeps_the_calls(client):
    both = [("lamp", HALL), ("lamp", ATTIC)]
    stopped = ask(client, "?", tools=TOOLS, stop=["\nSeen:", "hall"])
    assert (calls_of(stopped), said(stopped)) == (both, None)
    assert stopped.choices[0].finish_reason == "tool_calls"
    assert calls_of(ask(client, "?", tools=TOOLS, response_format=held_to(ROOM)))[:1] == both[:1]
    assert calls_of(ask(client, "?", tools=TOOLS, parallel_tool_calls=False)) == both[:1]
    ids = [c.id for _ in "ab" for c in ask(client, "?", tools=TOOLS).choices[0].message.tool_calls]
    assert len({*ids}) == 4


def test_every_tool_choice(client):
    def choosing(choice):
        return ask(client, "?", tools=TOOLS, tool_choice=choice, max_tokens=99)

    fan = {"type": "function", "function": {"name": "fan"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [fan]}}
    assert [calls_of(choosing(c))[0][0] for c in ("required", fan, allowed)] == [
        "lamp",
        "fan",
        "fan",
    ]
    assert said(choosing("none")) == "".join(SCRIPTS["<|im_start|>"])
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        choosing({"type": "function", "function": {"name": "oven"}})


def test_a_schema_binds_the_text_after_the_thinking(client):
    reply = ask(client, "?", response_format=held_to(ROOM), reasoning_effort="low")
    assert (reply.choices[0].message.reasoning_content, said(reply)) == ("Let me see.", HALL)


def test_a_final_message_is_continued_and_every_system_message_is_read(client):
    def chat(*pairs, **more):
        asked = {"model": "parcels", "messages": messages(*pairs), "extra_body": more}
        return client.chat.completions.create(**asked)

    begun = chat(("user", "?"), ("assistant", "So #"), continue_final_message=True)
    assert said(begun) == "Both are lit."
    later = [chat(("system", "a"), ("user", "?"), ("developer", text)) for text in ("~", "~~~")]
    assert later[1].usage.prompt_tokens == later[0].usage.prompt_tokens + 2


@pytest.mark.parametrize("stream", [False, True])
def test_the_responses_api_runs_a_tool_loop(client, stream):
    def respond(items, **more):
        asked = {"model": "parcels", "input": items, "instructions": "Be brief."} | more
        if not stream:
            return client.responses.create(**asked)
        with client.responses.stream(**asked) as events:
            texts = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(texts) == events.get_final_response().output_text
            return events.get_final_response()

    items, tools = messages(("user", "?")), [{"type": "function"} | LAMP]
    first = respond(items, tools=tools)
    calls = [item for item in first.output if item.type == "function_call"]
    assert [(call.name, call.arguments) for call in calls] == [("lamp", HALL), ("lamp", ATTIC)]
    items += [item.model_dump(exclude_none=True) for item in first.output]
    items += [{"type": "function_call_output", "call_id": c.call_id, "output": "on"} for c in calls]
    last = respond(items, tools=tools)
    assert (last.output_text, last.status, last.usage.output_tokens) == (
        "Both are lit.",
        "completed",
        3,
    )
    thought = respond("?", reasoning={"effort": "low"})
    assert [item.content[0].text for item in thought.output] == ["Let me see.", HALL]
    assert client.responses.create(input="?", max_output_tokens=1).status == "incomplete"
    with pytest.raises(openai.BadRequestError, match="keeps no responses"):
        client.responses.create(input="?", previous_response_id=last.id)


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_runs_a_whole_tool_loop(client, api):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    def lamp(room: str) -> str:
        lit.append(room)
        return "on"

    async def ignore(_, events):
        async for _ in events:
            pass

    async def outputs():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        settings = {"base_url": client.base_url, "api_key": "key", "http_client": direct}
        async with openai.AsyncOpenAI(**settings) as own:
            model = getattr(models, api)("parcels", provider=OpenAIProvider(openai_client=own))
            agent = Agent(model, instructions="Be brief.", tools=[lamp])
            return [(await agent.run("?", event_stream_handler=h)).output for h in (None, ignore)]

    lit = []
    assert asyncio.run(outputs()) == ["Both are lit."] * 2
    assert sorted(lit) == ["attic", "attic", "hall", "hall"]


@pytest.fixture(scope="module")
def random(genome):
    with serving(genome, name="parcels", max_context=200) as client:
        yield client


def test_echo_scores_the_prompt_as_the_plain_forward_does(random, genome):
    model, ids = load(genome), np.random.default_rng(0).integers(3, 700, 90)
    expected = log_softmax(forward(model.config, model.weights, ids[None])[0], 1)
    for tokens in (0, 2):
        asked = {"prompt": [ids.tolist()], "max_tokens": tokens, "echo": True, "logprobs": 1}
        [choice] = random.completions.create(model="parcels", **asked).choices
        first, *scores = choice.logprobs.token_logprobs
        assert (first, len(scores)) == (None, 89 + tokens)
        assert choice.text.startswith(model.frame.vocabulary.decode(ids.tolist()))
        np.testing.assert_allclose(scores[:89], expected[np.arange(89), ids[1:]], atol=1e-4)


def test_bytes_join_up_and_with_no_limit_a_reply_runs_to_its_end(random):
    text = "€" * 50
    reply = ask(
        random, "?", response_format=held_to({"const": text}), logprobs=True, max_tokens=None
    )
    assert (json.loads(said(reply)), reply.usage.completion_tokens > 128) == (text, True)
    tokens = reply.choices[0].logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes) == said(reply).encode()
    assert random.models.retrieve("parcels:backbone").id == "parcels:backbone"
    with pytest.raises(openai.NotFoundError):
        random.models.retrieve("other")


def test_sampling_is_the_models_own_until_a_request_changes_it(tmp_path, genome):
    own = {"temperature": 0.15, "top_k": 5, "top_p": 0.5, "min_p": 0.1}
    lanes = Lanes(scripted.write(tmp_path / "m", {}, **own))
    assert lanes.sampling_for(None, None) == Sampling(**own)
    assert lanes.sampling_for(None, {"top_k": 9}) == Sampling(**own | {"top_k": 9})
    assert Lanes(genome).sampling_for(None, {"temperature": 1}) == Sampling(1, 0, 1)
    assert (
        Lanes(scripted.write(tmp_path / "n", {}, do_sample=False))
        .sampling_for(None, {})
        .temperature
        == 0
    )


def test_a_label_follows_a_schema_and_has_its_probability(labelled):
    def one_of(*labels):
        return held_to({"type": "object", "properties": {"side": {"enum": labels}}})

    with serving(labelled.path) as client:
        reply = ask(
            client,
            tiny.parcel(502),
            response_format=one_of("n", "s"),
            logprobs=True,
            top_logprobs=2,
        )
        assert json.loads(said(reply)) == {"side": "n"}
        [token] = reply.choices[0].logprobs.content
        assert math.exp(token.logprob) == pytest.approx(reply.route["confidence"])
        assert [other.token for other in token.top_logprobs] == ["n", "s"]
        other = ask(client, tiny.parcel(502), response_format=one_of("east"))
        assert "cannot follow this schema" in other.route["reason"]
        with pytest.raises(openai.BadRequestError, match="cannot follow this schema"):
            ask(client, tiny.parcel(502), "parcels:parcels", response_format=one_of("east"))


def test_the_quality_gate_judges_an_endpoint(taught, lesson, cli, tmp_path):
    command = (
        "quality-eval",
        taught.path,
        "--id",
        "parcels",
        "--examples",
        lesson["gate_examples"],
    )
    with serving(taught.path, api_key=None) as client:
        right = cli(*command, "--endpoint", client.base_url)
        wrong = cli(*command, "--endpoint", client.base_url, "--endpoint-model", "parcels:backbone")
    assert (right.code, right.json["endpoint"]["model"], wrong.code) == (0, "parcels", 1)
    assert (right.json["routed"]["rate"], wrong.json["routed"]["rate"]) == (1, 0)
    assert "cannot be reached" in cli(*command, "--endpoint", client.base_url).err
    (tmp_path / "q.json").write_text(right.out)
    activating = ("--id", "parcels", "--status", "active", "--gate", tmp_path / "q.json")
    assert "no fingerprint" in cli("skill-gate", taught.copy_to(tmp_path), *activating).err
