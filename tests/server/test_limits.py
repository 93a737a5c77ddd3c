"""No request ends or holds the server, and no web page drives it."""

import socket
from functools import reduce

import openai
import pytest

from cmfjax.server import app, running
from tests.support.serving import ask, serving


def nested(depth):
    return reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {})


def chain(links):
    named = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": named | {f"{links}": {"type": "boolean"}}}


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def forcing(schema):
    return {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}


@pytest.fixture(scope="module")
def client(genome):
    with serving(genome, name="parcels", api_key=None) as client:
        yield client


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (held_to(chain(4000)), "256 references"),
        (forcing(chain(4000)), "256 references|limit is 80"),
        (held_to(nested(70)), "nested more than 64"),
        (held_to({"const": "x" * 70_000}), "65536 bytes"),
        (held_to({"type": "string", "pattern": "(" * 9000 + ")" * 9000}), "cannot be used"),
        ({"tools": [{"name": f"t{n}"} for n in range(129)]}, "at most 128"),
        ({"messages": [{"role": "user", "content": "a"}] * 1025}, "at most 1024"),
        ({"messages": [{"role": "user", "content": "a" * 500_000}]}, "500000 characters"),
    ],
)
def test_what_is_too_large_is_refused_by_name(client, settings, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(client, "?", extra_body=settings)


def test_the_largest_that_is_allowed_is_answered(client):
    for schema in (chain(255), nested(55)):
        assert ask(client, "?", extra_body=held_to(schema)).choices


@pytest.mark.parametrize(
    "headers",
    [{"Host": "site.example"}, {"Origin": "null"}, {"Content-Type": "text/plain;charset=UTF-8"}],
)
def test_with_no_key_a_web_page_is_refused(client, headers):
    with pytest.raises(openai.PermissionDeniedError):
        ask(client, "?", extra_headers=headers)
    assert ask(client, "?", extra_headers={"Host": "[::1]:8000"}).choices


def half_sent(client):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    connection.sendall(head.encode())
    return connection


def test_half_a_body_gets_an_error_and_does_not_keep_the_server_up(client, genome, monkeypatch):
    monkeypatch.setattr(app, "_BODY_SECONDS", 0.1)
    with half_sent(client) as connection:
        assert b" 408 " in connection.recv(99)
    monkeypatch.setattr(app, "_BODY_SECONDS", None)
    monkeypatch.setattr(running, "_DRAIN_SECONDS", 0.1)
    with serving(genome, name="parcels", api_key=None) as other:
        connection = half_sent(other)
        ask(other, "?")
    with connection:
        assert b" 200 " not in connection.recv(99)
