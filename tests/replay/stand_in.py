"""Runs of the real areev, whose model is a seeded stand-in on loopback.

`python -m tests.replay.stand_in` records `model_runs.json.xz` again.
"""

import json
import lzma
import os
import random
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

from cmfjax.replay.journals.areev_store import import_runs

RECORDED = Path(__file__).with_name("model_runs.json.xz")
SCHEMA = {
    "type": "object",
    "required": ["n"],
    "additionalProperties": False,
    "properties": {
        "n": {"type": "integer", "minimum": 0, "multipleOf": 2},
        "tag": {"type": "string", "pattern": "^a", "maxLength": 3},
        "list": {"type": "array", "minItems": 1, "items": {"enum": [1, "x"]}},
    },
}
FITTING = [{"n": 2}, {"n": 0, "tag": "ab"}, {"n": 4, "list": [1, "x"]}]
UNFITTING = [{}, [], {"n": 2.0}, {"n": True}, {"n": 3}, {"n": -2}, {"n": 2, "other": 1}]
UNFITTING += [{"n": 2} | x for x in ({"tag": "b"}, {"tag": "abcd"}, {"list": []}, {"list": [1.0]})]
# `open` fans out to `think` when the input says so, and `flaky` always fails.
TOOL = 'cat; [ "$AREEV_TOOL_NAME" != flaky ]'
PLAN = {
    "nodes": ["open", "think", "also", "look.up", "flaky"],
    "edges": [
        {"src": "open", "dst": "think"},
        {"src": "open", "dst": "also", "cond": "both"},
        {"src": "think", "dst": "look.up"},
        {"src": "think", "dst": "flaky", "cond": "never"},
    ],
    "llm": {"also": {"instruction": "Check it.", "tools": ["look.up"], "max_tokens": 20}},
}
CANDIDATES = [
    PLAN
    | {
        "edges": [
            *PLAN["edges"][:2],
            {"src": "think", "dst": "look.up", "cond": "ok"},
            PLAN["edges"][3],
        ]
    },
    {"nodes": ["open", "think"], "edges": PLAN["edges"][:1]},
]


def completion(rng):
    """A status and a body: mostly tool calls, of which some are wrong."""
    if rng.random() < 0.12:
        status, code = rng.choice([(500, "busy"), (400, "bad"), (400, "context_length_exceeded")])
        return status, {"error": {"code": code, "message": code}}
    message = {"role": "assistant", "content": rng.choice(['{"ok": true}', "done", "[1]", "{}"])}
    if rng.random() < 0.7:
        names = rng.choices(["look_up", "flaky", "missing"], [12, 2, 1], k=rng.randint(1, 2))
        message["tool_calls"] = [
            {
                "id": f"call{rng.randrange(99)}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": json.dumps(rng.choice(FITTING * 8 + UNFITTING)),
                },
            }
            for name in names
        ]
    usage = {"prompt_tokens": rng.randrange(20, 60), "completion_tokens": rng.randrange(1, 20)}
    reason = "tool_calls" if "tool_calls" in message else "stop"
    return 200, {"choices": [{"message": message, "finish_reason": reason}], "usage": usage}


@contextmanager
def serving(rng):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = completion(rng)
            self.send_response(status)
            self.send_header("Content-Length", len(data := json.dumps(body).encode()))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with mock.patch.dict(os.environ, STAND_IN_KEY="none", NO_PROXY="127.0.0.1"):
                yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def record(areev, folder, seed, count):
    """The imported runs, with areev's own verdicts and its shadows of them."""
    rng, ids = random.Random(seed), [f"r{number}" for number in range(count)]
    db = areev.Areev(str(folder / "areev.db"), ns="ops", telemetry="off")
    for name in ("open", "look.up", "flaky"):
        tool = {"tool_name": name, "kind": "definition", "tool_description": name}
        db.add("tool", json.dumps(tool | {"input_schema": SCHEMA, "strict": name == "look.up"}))
    address = db.add("workflow", json.dumps(PLAN))
    with serving(random.Random(seed)) as url:
        for run_id in ids:
            value = rng.choice([{}, {"both": True}, {"$send": [{"node": "think"}] * 2}])
            limits = {
                "max_tokens": rng.choice([None, None, rng.randrange(20, 300)]),
                "max_effects_per_attempt": rng.choice([None, None, 4]),
                "llm_tool_result_chars": rng.choice([None, 7]),
                "llm_context_tokens": rng.choice([None, None, 84]),
            }
            model = {"model": "openai:stand-in", "base_url": url, "key_env": "STAND_IN_KEY"}
            db.run_start(
                address, run_id, json.dumps(value), TOOL, llm_max_tokens=30, **model, **limits
            )
    verdicts = [json.loads(db.run_verify(run_id))["verified"] for run_id in ids]
    hashes = [address, *(db.add("workflow", json.dumps(plan)) for plan in CANDIDATES)]
    shadows = {stored: json.loads(db.run_shadow(ids, plan=stored)) for stored in hashes}
    del db
    runs = import_runs(folder / "areev.db", limit=count)
    return runs | {"verdicts": verdicts, "shadows": shadows}


if __name__ == "__main__":
    import areev

    with tempfile.TemporaryDirectory() as scratch:
        RECORDED.write_bytes(
            lzma.compress(json.dumps(record(areev, Path(scratch), 0, 40)).encode())
        )
