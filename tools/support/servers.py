"""Starting cmfjax's server or llama.cpp's on loopback, and asking either as an OpenAI client."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

PEERS = Path.home() / ".cache" / "cmfjax" / "peers"
HOST, CHAT = "127.0.0.1", "/v1/chat/completions"
THREADS = len(os.sched_getaffinity(0))
_PATIENCE = 900


@dataclass
class Answer:
    status: int
    text: str = ""
    route: dict = field(default_factory=dict)
    arguments: list = field(default_factory=list)
    """Of each call."""
    finish_reason: str | None = None
    tokens: int = 0
    first_seconds: float | None = None
    """Until the first text, and like `seconds` from before the connection."""
    seconds: float = 0.0


@dataclass
class Server:
    port: int
    process: psutil.Process

    @contextmanager
    def sent(self, path, body=None):
        """The connection, with the request sent. Leaving the block hangs up."""
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=_PATIENCE)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"Content-Type": "application/json"})
            yield connection

    def fetch(self, path, body=None):
        with self.sent(path, body) as connection:
            return connection.getresponse().read().decode()

    def chat(self, messages, **settings):
        """A greedy reply, unless `settings` say otherwise."""
        body, start = {"messages": messages, "temperature": 0} | settings, time.perf_counter()
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        with self.sent(CHAT, body) as connection:
            response = connection.getresponse()
            answer = Answer(response.status)
            events = (line[6:] for line in response if line.startswith(b"data: {"))
            for part in map(json.loads, events if body.get("stream") else [response.read()]):
                answer.route = part.get("route", answer.route)
                answer.tokens = (part.get("usage") or {}).get("completion_tokens", answer.tokens)
                for choice in part.get("choices", ()):
                    said = choice.get("delta") or choice.get("message") or {}
                    answer.text += said.get("content") or ""
                    calls = said.get("tool_calls") or ()
                    answer.arguments += [call["function"]["arguments"] for call in calls]
                    answer.finish_reason = choice["finish_reason"]
                if answer.text and answer.first_seconds is None:
                    answer.first_seconds = time.perf_counter() - start
        answer.seconds = time.perf_counter() - start
        return answer

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])


def user(text):
    return [{"role": "user", "content": text}]


def wait_for(find, what):
    deadline = time.monotonic() + _PATIENCE
    while not (found := find()):
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.1)
    return found


@contextmanager
def _running(command, announcement):
    """`announcement` finds the port in what the program prints once it is ready."""
    with tempfile.NamedTemporaryFile() as log:
        process = psutil.Popen([*map(str, command)], stdout=log, stderr=log)

        def announced():
            printed = Path(log.name).read_text(errors="replace")
            if process.poll() is not None:
                raise SystemExit(f"{command[0]} ended:\n{printed[-2000:]}")
            return re.search(announcement, printed)

        try:
            yield Server(int(wait_for(announced, command[0])[1]), process)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait()


def cmfjax_server(file, *flags):
    command = [sys.executable, "-m", "cmfjax", "serve", file, "--host", HOST, "--port", 0, *flags]
    return _running(command, r"Ready at http://[\d.]+:(\d+)")


def llama_server(peers, file, *flags):
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    program = peers / "llama" / "bin" / "llama-server"
    command = [program, "-m", file, "--host", HOST, "--port", port, "-t", THREADS, "--offline"]
    return _running([*command, *flags], r"listening on http://[\d.]+:(\d+)")


def as_type(peers, file, kind):
    """A copy of a GGUF file, with its matrices in another of llama.cpp's types."""
    program, copy = peers / "llama" / "bin" / "llama-quantize", file.with_stem(kind)
    subprocess.run([program, file, copy, kind], check=True, capture_output=True)
    return copy
