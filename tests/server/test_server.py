"""A real server on loopback, driven by OpenAI's own client."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jax
import numpy as np
import openai
import pytest
from scipy.special import log_softmax

from cmfjax.data import read_prompts
from cmfjax.engine.programs import log_odds
from cmfjax.gates import skill_gate
from cmfjax.model.loading import Loader
from cmfjax.routing import Lanes
from cmfjax.server.dispatcher import BusyError, Dispatcher, answer_alone
from cmfjax.server.sequences import Order
from cmfjax.server.served import Served
from tests.support import edits, tiny
from tests.support.serving import ask, eventually, get, said, serving

PARCEL, QUESTION = tiny.parcel(502), "Who wrote Hamlet?"


@pytest.fixture(scope="module")
def client(taught):
    with serving(taught.path, max_body_bytes=5000) as client:
        yield client


def test_the_first_model_routes_and_the_others_pin(client):
    assert [m.id for m in client.models.list()] == [
        "parcels",
        "parcels:backbone",
        "parcels:parcels",
    ]
    own = ask(client, PARCEL)
    assert (said(own), own.route["target"], own.choices[0].finish_reason) == (
        "n",
        "parcels",
        "stop",
    )
    assert own.usage.completion_tokens == 2
    assert ask(client, PARCEL, "parcels:backbone").route["target"] == "backbone"
    assert client.post("/route", body={"prompt": PARCEL}, cast_to=object)["target"] == "parcels"
    assert 'cmfjax_replies_total{finish_reason="stop",target="parcels"}' in get(client, "metrics")
    assert json.loads(get(client, "healthz")) == {"status": "ok"}


def test_no_request_compiles_anything_once_the_server_is_ready(client, caplog):
    asked = [(text * n, new) for text in ("hi ", PARCEL) for n in (1, 2) for new in (2, 33)]

    def send(request):
        with suppress(openai.BadRequestError):
            return ask(client, request[0], max_tokens=request[1], temperature=0.5)

    jax.config.update("jax_log_compiles", True)
    try:
        with ThreadPoolExecutor(24) as pool:
            replies = [*map(send, asked), *pool.map(send, asked * 3)]
    finally:
        jax.config.update("jax_log_compiles", False)
    assert {reply.route["target"] for reply in replies if reply} == {"backbone", "parcels"}
    assert [line[:200] for line in caplog.messages if line.startswith("Compiling")] == []


def test_another_path_is_named_once_and_in_healthz_until_it_is_gated(taught, tmp_path, cli, caplog):
    path = taught.copy_to(tmp_path)
    with serving(path, rows=3) as client:
        assert said(ask(client, PARCEL)) == "n"
        assert "gated with rows 16, and this is 3" in json.loads(get(client, "healthz"))["warning"]
        assert cli("regate", path, "--rows", 3).json["g2"]
        eventually(lambda: json.loads(get(client, "healthz")) == {"status": "ok"})
    assert caplog.text.count("was gated") == 1


def test_a_system_prompt_does_not_turn_the_skill_off(client):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": PARCEL}]
    assert (
        said(client.chat.completions.create(model="parcels", messages=messages, max_tokens=12))
        == "n"
    )


def test_replies_under_load_are_those_of_the_gated_path(client, taught):
    prompts = [
        *tiny.short_general_prompts()[:70],
        *(r["prompt"] for r in tiny.parcel_examples(range(10))),
    ]
    with ThreadPoolExecutor(32) as pool:
        served = [*pool.map(lambda text: said(ask(client, text)), prompts)]
    assert served == [reply.text for reply in Lanes(taught.path).run(prompts, 12)]


def test_log_probabilities_have_the_gated_bits(client, taught):
    lanes = Lanes(taught.path)
    [(_, logits)] = lanes.logits([QUESTION], lanes.decide([QUESTION]), 11)
    found = ask(client, QUESTION, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    best = np.sort(log_softmax(logits.astype(np.float64), 1))[:, ::-1]
    served = np.float32([(token.logprob, token.top_logprobs[1].logprob) for token in found])
    np.testing.assert_allclose(served, best[:, :2], atol=1e-5)
    padded = np.pad(logits, ((0, 4), (0, 0)))
    np.testing.assert_array_equal(served, log_odds(padded, padded.argmax(1))[1][:12, 1:3])
    fewer = ask(client, QUESTION, logprobs=True, top_logprobs=2, max_tokens=5)
    assert fewer.choices[0].logprobs.content == found[:5]


def test_a_seeded_reply_is_the_same_alone_under_load_and_in_run(client, taught, cli):
    def sample(seed):
        return said(ask(client, QUESTION, temperature=2, seed=seed))

    with ThreadPoolExecutor(8) as pool:
        together = [*pool.map(sample, range(8))]
    assert (len(set(together)), sample(3)) == (8, together[3])
    flags = ("-n", 12, "--temperature", 2, "--seed", 3, "--rows", 16, "--json")
    assert cli("run", taught.path, "-p", QUESTION, *flags).json[0]["text"] == together[3]


def test_a_stream_adds_up_to_the_reply_and_both_obey_stop_strings(client):
    whole = said(ask(client, QUESTION))
    for stop, text, finish in (
        (None, whole, "length"),
        (whole[7:12], whole.partition(whole[7:12])[0], "stop"),
    ):
        *chunks, last = ask(
            client, QUESTION, stop=stop, stream=True, stream_options={"include_usage": True}
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert (chunks[0].route["target"], chunks[-1].choices[0].finish_reason) == (
            "backbone",
            finish,
        )
        plain = ask(client, QUESTION, stop=stop)
        assert (said(plain), plain.usage) == (text, last.usage)


def test_a_completion_continues_the_bare_text(client, taught):
    done = client.completions.create(model="parcels", prompt=QUESTION, max_tokens=12, temperature=0)
    assert done.usage.prompt_tokens == len(Lanes(taught.path).frame.encode(QUESTION))
    assert done.choices[0].text != said(ask(client, QUESTION))


def test_a_schema_makes_a_random_model_write_json(client):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": ["x", "y"]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    assert json.loads(said(ask(client, QUESTION, response_format=wanted))) in (
        {"a": "x"},
        {"a": "y"},
    )


@pytest.mark.parametrize(
    ("settings", "status", "cause"),
    [
        ({"n": 2}, 400, "n: "),
        ({"frequency_penalty": 1}, 400, "frequency_penalty"),
        ({"extra_body": {"typical_p": 0.1}}, 400, "typical_p: it is not supported"),
        ({"max_tokens": 500}, 400, "limit is 80"),
        ({"model": "other"}, 404, "parcels:backbone"),
        ({"user": "x" * 6000}, 413, "5000 bytes"),
        ({"extra_headers": {"Authorization": "Bearer no"}}, 401, "API key"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": {"type": "no"}},
                }
            },
            400,
            "schema",
        ),
    ],
)
def test_bad_requests_get_openais_errors(client, settings, status, cause):
    with pytest.raises(openai.APIStatusError) as refused:
        ask(client, QUESTION, **settings)
    assert (refused.value.status_code, cause in refused.value.body["message"]) == (status, True)


def test_a_message_beyond_the_context_is_not_even_routed(client):
    with pytest.raises(openai.BadRequestError, match="server's limit is 80"):
        client.post("/route", body={"prompt": "a b " * 60}, cast_to=object)


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_slot(taught):
    served = Served.of(Lanes(taught.path), 512)
    dispatcher, events = Dispatcher(served, max_requests=2), []
    leaving, too_long = (
        Order(QUESTION, events.append, max_tokens=12, sampling={"temperature": 0}),
        Order("a b " * 900, events.append),
    )
    dispatcher.submit(leaving)
    dispatcher.submit(too_long)
    with pytest.raises(BusyError):
        dispatcher.submit(Order(QUESTION, events.append))
    dispatcher.turn()
    assert (dispatcher.in_flight, sum(isinstance(event, Exception) for event in events)) == (1, 1)
    leaving.cancelled.set()
    events.clear()
    answer_alone(dispatcher)
    assert (events, served.engine.busy) == ([], False)


def test_a_step_that_fails_ends_its_requests_and_the_next_are_answered(taught, monkeypatch):
    dispatcher, events = Dispatcher(Served.of(Lanes(taught.path), 80)), []
    with monkeypatch.context() as patch:
        patch.setattr("cmfjax.engine.programs.keep_picked", lambda *_: 1 / 0)
        answer_alone(dispatcher, Order(PARCEL, events.append, max_tokens=4))
    assert isinstance(events[-1], ZeroDivisionError)
    answer_alone(dispatcher, Order(PARCEL, events.append, max_tokens=4))
    assert events[-1].text == "n"


def test_a_changed_file_is_swapped_in_only_if_it_verifies(taught, tmp_path, caplog):
    path, log = taught.copy_to(tmp_path), tmp_path / "traffic.jsonl"
    with serving(path, log=log, shadow=True) as client:
        skill_gate(path, "parcels", [], "quarantine")
        eventually(lambda: len(client.models.list().data) == 2)
        assert ask(client, PARCEL).route["target"] == "backbone"
        damaged = shutil.copy(taught.path, tmp_path / "damaged")
        edits.tensor_bytes(damaged, edits.UP)[0] ^= 1
        damaged.replace(path)
        eventually(lambda: "does not match its hash" in caplog.text)
        assert ask(client, QUESTION).route["target"] == "backbone"
    assert [row["shadow_target"] for row in tiny.read_jsonl(log)] == ["parcels", "backbone"]
    assert [row.prompt for row in read_prompts(log)] == [PARCEL, QUESTION]


def test_chat_shows_each_turns_route(taught, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n\n{PARCEL}\n/reset\n{PARCEL}\n"))
    outcome = cli("chat", taught.path, "-n", 4)
    assert (outcome.code, outcome.out.count("[backbone]")) == (0, 2)
    assert outcome.out.endswith("[parcels] n\n")


def test_labels_come_in_batches_and_need_no_backbone(labelled, monkeypatch):
    def classify(**body):
        return client.post("/classify", body=body, cast_to=object)["data"]

    def counted(loader, *skill, load=Loader.load):
        loads.append(skill)
        return load(loader, *skill)

    loads = []
    monkeypatch.setattr(Loader, "load", counted)
    with serving(labelled.path, otherwise="Ask a person.", max_requests=3) as client:
        found = classify(input=[PARCEL, QUESTION, "", PARCEL * 40] * 5)
        assert [row["label"] for row in found[:3] + found[16:19]] == ["n", None, None] * 2
        assert [row["index"] for row in found] == [*range(20)]
        assert found[0]["confidence"] == Lanes(labelled.path).decide([PARCEL])[0].choice.confidence
        assert classify(input=QUESTION, model="parcels:parcels")[0]["label"] in ("n", "s")
        assert [said(ask(client, text)) for text in (PARCEL, QUESTION)] == ["n", "Ask a person."]
        for body in ({"input": []}, {"input": [3]}, {"input": "a", "skill": "typo"}):
            with pytest.raises(openai.BadRequestError):
                classify(**body)
        assert not loads
        [wanted] = Lanes(labelled.path).run([QUESTION], 12)
        assert said(ask(client, QUESTION, "parcels:backbone")) == wanted.text
        with pytest.raises(openai.BadRequestError, match="80"):
            ask(client, QUESTION * 40, "parcels:backbone")
