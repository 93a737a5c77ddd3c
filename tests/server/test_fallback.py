"""The fallback, the log, feedback and the shares in `/metrics`."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from cmfjax._io.remote import Remote
from cmfjax.data import read_prompts
from cmfjax.data.answers import with_calls
from cmfjax.data.messages import ToolCall
from cmfjax.data.traffic import FALLBACK, read_traffic
from cmfjax.errors import InputError
from tests.support import tiny
from tests.support.serving import ask, get, said, serving, tell
from tools.examples.stand_in_teacher import standing_in
from tools.support.servers import cmfjax_server

PARCEL, QUESTION = tiny.parcel(502), "Who wrote Hamlet?"
CALL = with_calls("", [ToolCall("ring", '{"n": 1}')])


def behind(url):
    return {"fallback": Remote("fallback", url, "large")}


def test_only_what_no_skill_takes_leaves_and_all_is_logged(labelled, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this host")
    log = tmp_path / "log.jsonl"
    with (
        standing_in({QUESTION: "Shakespeare", "Ring me": CALL, PARCEL: "two"}.get) as large,
        serving(labelled.path, log=log, **behind(large.url)) as client,
    ):
        own, pinned = ask(client, PARCEL), ask(client, QUESTION, "parcels:backbone")
        assert (said(own), pinned.route["target"], large.asked) == ("n", "backbone", [])
        whole, chunks = ask(client, QUESTION), [*ask(client, QUESTION, stream=True)]
        assert (
            said(whole)
            == "".join(c.choices[0].delta.content or "" for c in chunks)
            == "Shakespeare"
        )
        assert {(r.route["target"], r.route["model"]) for r in (whole, chunks[0])} == {
            ("fallback", "large")
        }
        called = [*ask(client, "Ring me", stream=True)][-1]
        assert "no skill can take it" in ask(client, PARCEL, n=2).route["reason"]
        tell(client, own.id, response="s")
        tell(client, chunks[0].id, good=False)
        metrics = get(client, "metrics")
    body, headers = large.asked[0]
    assert (body["model"], body["max_tokens"], headers["Authorization"]) == (
        "large",
        12,
        "Bearer none",
    )
    found = read_traffic(log)
    first, streamed = found[own.id], found[chunks[0].id]
    assert (first.row.response, first.answered_by, first.correction) == ("n", "parcels", "s")
    assert first.confidence == own.route["confidence"]
    assert (streamed.row.response, streamed.answered_by, streamed.good) == (
        "Shakespeare",
        FALLBACK,
        False,
    )
    assert found[called.id].row.response == CALL
    assert tiny.read_jsonl(log)[0]["request"]["max_tokens"] == 12 and log.stat().st_mode & 0o77 == 0
    assert [row.prompt for row in read_prompts(log)] == [PARCEL, *[QUESTION] * 3, "Ring me"]
    assert 'local_share{skill="parcels"} 0.2' in metrics
    assert 'corrections_total{skill="parcels"} 1.0' in metrics


def test_a_declined_request_counts_for_the_skill_that_was_nearest(labelled):
    with serving(labelled.path, otherwise="No.") as client:
        messages = [
            {"role": "system", "content": "Translate."},
            {"role": "user", "content": PARCEL},
        ]
        reply = client.chat.completions.create(model="parcels", messages=messages)
        ask(client, QUESTION)
        assert 'declined_share{skill="parcels"} 0.5' in get(client, "metrics")
        with pytest.raises(openai.BadRequestError, match="--log"):
            tell(client, reply.id, good=True)


def test_a_slow_or_broken_fallback_gives_an_error_and_stalls_nothing(labelled, monkeypatch):
    monkeypatch.setenv("CMFJAX_FALLBACK_KEY", "s3cret")
    reached, released = threading.Event(), threading.Event()

    def answer(text):
        if text == QUESTION:
            reached.set()
            released.wait(60)
        return 500

    with (
        standing_in(answer) as large,
        serving(labelled.path, fallback_seconds=2, max_requests=1, **behind(large.url)) as client,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(ask, client, QUESTION, stream=True)
        assert reached.wait(60) and said(ask(client, PARCEL)) == "n" and not released.is_set()
        slow = waiting.exception()
        released.set()
        broken = pool.submit(ask, client, "Hello").exception()
    assert (slow.status_code, broken.status_code) == (504, 502)
    assert "in time" in str(slow) and "Bearer KEY" in str(broken)


def test_a_fallback_that_is_down(labelled):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            serving(
                labelled.path, **behind(f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
            ) as client,
            pytest.raises(openai.InternalServerError, match="cannot be reached"),
        ):
            ask(client, QUESTION)


@pytest.mark.parametrize(
    ("url", "model"),
    [
        ("http://127.0.0.1/v1", None),
        (None, "a"),
        ("localhost:80", "a"),
        ("http://me:key@127.0.0.1/v1", "a"),
    ],
)
def test_a_remote_needs_a_url_with_no_key_and_a_model(url, model):
    with pytest.raises(InputError, match="--fallback"):
        Remote.of("fallback", url, model)


def test_acknowledged_feedback_outlives_a_kill_and_a_cut_line(labelled, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text('{"prompt": "Hi", "src": "backbone", "version": 1}\n')
    with cmfjax_server(labelled.path, "--log", log) as server:
        [label] = json.loads(server.fetch("/v1/classify", {"input": PARCEL}))["data"]
        assert "error" not in server.fetch("/v1/feedback", {"id": label["id"], "good": True})
        server.process.send_signal(signal.SIGKILL)
    with log.open("a") as stream:
        stream.write('{"id": "cut", "ti')
    with serving(labelled.path, log=log) as client:
        assert len(read_prompts(log)) == 2
        tell(client, later := ask(client, PARCEL).id, response="s")
        tell(client, label["id"], good=False)
        for wrong in ({}, {"good": "yes"}, {"response": " "}, {"good": True, "response": "s"}):
            with pytest.raises(openai.BadRequestError):
                tell(client, later, **wrong)
        for unknown in ("cut", later[:-1]):
            with pytest.raises(openai.NotFoundError):
                tell(client, unknown, good=True)
    old, first, second = read_traffic(log).values()
    assert (old.row.prompt, first.row.response, first.good, second.correction) == (
        "Hi",
        "n",
        False,
        "s",
    )
    assert '"good": true' in log.read_text()
