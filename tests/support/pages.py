"""Following a page of the manual on the tiny model, in the current folder.

That model cannot read English, so the files and messages that pages name have stand-ins.
"""

import csv
import json
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from cmfjax.cli import main
from tests.support import peers, tiny
from tests.support.manuals import ROOT
from tools.support.servers import PEERS

_MESSAGES = ("My rear brake squeals in the rain", "We are out of garlic presses, get 15 more")
_PROGRAMS = {
    "cmfjax": [sys.executable, "-m", "cmfjax"],
    "python": [sys.executable],
    "llama-server": [str(PEERS / "llama/bin/llama-server"), "--offline"],
}
_TINY = {"learning_rate": 1e-2, "drift_bound": 1e3, "retention_bound": -1.0}


def _write_sheet(name, header, rows):
    with Path(name).open("w", newline="") as sheet:
        csv.writer(sheet).writerows([header, *rows])


def write_stand_ins(lesson):
    def labelled(numbers):
        return [(row["prompt"], row["response"]) for row in tiny.parcel_examples(numbers)]

    def calls(numbers):
        names, arguments = {"n": "order", "s": "send_back"}, {"item": "x", "count": 1}
        own = ((text, {"name": names[x], "arguments": arguments}) for text, x in labelled(numbers))
        return [(text, json.dumps(call)) for text, call in own]

    held_out = range(1001, 1041)
    usual = labelled(n + n // 2 for n in range(300))
    later = [
        (text.partition(">>")[0] + ">> VIOLINS VIOLINS", "fit")
        for text, _ in labelled(range(500, 560))
    ]
    _write_sheet("bicycle.csv", ("text", "label"), usual + later)
    _write_sheet("held-out.csv", ("text", "label"), labelled(held_out))
    _write_sheet("orders.csv", ("request", "tool_call"), calls(range(200)))
    _write_sheet("held-out-orders.csv", ("request", "tool_call"), calls(held_out))
    _write_sheet("elements.csv", ("key", "answer"), [("neon", "A noble gas.")])
    general = (row["prompt"] for row in tiny.read_jsonl(lesson["general_gate"]))
    Path("general.txt").write_text("\n".join(text.replace("\n", " ") for text in general), "utf-8")
    Path("neighbours.txt").write_text("\n".join(map(tiny.weather, range(40))))
    settings = _TINY | {name: str(lesson[name]) for name in ("general", "general_gate")}
    Path("tiny.toml").write_text("".join(f"{key} = {own!r}\n" for key, own in settings.items()))


class Reader(ExitStack):
    """Leaving the block stops the servers that the page started."""

    def __init__(self, checkpoint):
        super().__init__()
        self.names = {}
        self._stand_ins = dict.fromkeys(_MESSAGES, tiny.parcel(502))
        self._stand_ins[peers.SMOLLM2] = str(checkpoint)

    def follow(self, blocks):
        for language, text in blocks:
            if named := re.match(r"# (\w+\.\w+)\n", text):
                more = Path("tiny.toml").read_text() if language == "toml" else ""
                Path(named[1]).write_text(self._with_stand_ins(text) + more)
            elif language == "python":
                exec(self._with_stand_ins(text), self.names)
            else:
                for line in text.replace("\\\n", "").splitlines():
                    self._run(line)

    def _with_stand_ins(self, text):
        for theirs, ours in self._stand_ins.items():
            text = text.replace(theirs, ours)
        return text

    def _run(self, line):
        program, *words = shlex.split(self._with_stand_ins(line), comments=True)
        if program == "cp":
            assert (ROOT / words[0]).is_file() and Path(Path(words[0]).name).is_file()
        elif program in ("pip", "make"):
            return  # CI has run these to get here, or runs what they call
        elif words[-1] == "&":
            self._serve(_PROGRAMS[program], words[:-1])
        elif program == "curl":
            subprocess.run([program, "--fail", "--silent", "--noproxy", "*", *words], check=True)
        else:
            assert program == "cmfjax"
            if words[0] == "teach" and not words[1].endswith(".toml"):
                words.append("tiny.toml")
            try:
                main(words)
            except SystemExit as stopped:
                assert stopped.code == line.endswith("# exits 1"), line

    def _serve(self, program, words):
        usual = words[words.index("--port") + 1] if "--port" in words else 8000
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server = self.enter_context(subprocess.Popen([*program, *words, "--port", str(port)]))
        self.callback(server.terminate)
        self._stand_ins[f"127.0.0.1:{usual}"] = f"127.0.0.1:{port}"
        asking = ["curl", "--silent", "--noproxy", "*", f"http://127.0.0.1:{port}/v1/models"]
        # llama-server answers while it is still loading.
        while (
            said := subprocess.run(asking, capture_output=True)
        ).returncode or b"503" in said.stdout[:99]:
            assert server.poll() is None, words
            time.sleep(0.2)
