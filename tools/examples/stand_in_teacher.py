"""A teacher or fallback that costs nothing: it looks each prompt up in a file of examples.

python -m tools.examples.stand_in_teacher EXAMPLES --port 8080

It listens on loopback, and speaks enough of the OpenAI API for `teach` and `serve`.
"""

import argparse
import json
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cmfjax.data import read_examples
from cmfjax.data.answers import written_calls


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((body, self.headers))
        found = self.server.answer(
            body["prompt"] if "prompt" in body else body["messages"][-1]["content"]
        )
        with suppress(ConnectionError):
            if isinstance(found, int):
                fault = {"error": {"message": f"no, {self.headers['Authorization']}"}}
                self._send(found, "application/json", [json.dumps(fault)])
                return
            answer = written_calls(found)
            calls = [call.to_json() | {"index": n} for n, call in enumerate(answer.tool_calls)]
            more, finish = ({"tool_calls": calls}, "tool_calls") if calls else ({}, "stop")
            if not body.get("stream"):
                message = {"role": "assistant", "content": answer.text} | more
                self._send(200, "application/json", [_part(finish, message=message)])
                return
            chunks = [_part(None, delta={"content": letter}) for letter in answer.text]
            events = [*chunks, _part(finish, delta=more), "[DONE]"]
            self._send(200, "text/event-stream", (f"data: {event}\n\n" for event in events))

    def _send(self, status, kind, pieces):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.writelines(piece.encode() for piece in pieces)

    def log_message(self, *_):
        pass


def _part(finish, **said):
    kind = "chat.completion" + ".chunk" * ("delta" in said)
    choice = {"index": 0, "finish_reason": finish} | said
    return json.dumps({"id": "x", "object": kind, "created": 0, "model": "x", "choices": [choice]})


@contextmanager
def standing_in(answer, port=0):
    """`answer` gives a prompt its text or an HTTP status. The server has `url` and `asked`."""
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.answer, server.asked = answer, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    known = {row.prompt: row.response for row in read_examples(args.examples)}
    with standing_in(lambda text: known.get(text, "I cannot say."), args.port) as server:
        print(f"Ready at {server.url}", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


if __name__ == "__main__":
    main()
