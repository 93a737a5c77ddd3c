"""Send a server mixed requests from many clients, roll its skill back midway, and check them all.

    python -m tools.checks.soak
    python -m tools.checks.soak --file taught.cmf --prompts task.jsonl --requests 200

With no file it teaches the tests' tiny model two versions of a skill. Each greedy reply must be
what `Lanes.run` gives for that request alone, and each seeded one what the idle server gave.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from cmfjax.cli.runtime import configure_jax
from cmfjax.data import Conversation, read_prompts
from cmfjax.gates import rollback
from cmfjax.model import convert
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from tests.support import tiny
from tools.support.servers import CHAT, cmfjax_server, user, wait_for

CONTEXT, BODY_BYTES, MOST_GROWTH = 400, 4096, 1.1
KINDS = {
    "whole": 8,
    "streamed": 6,
    "seeded": 2,
    "leaves": 1,
    "leaves a stream": 1,
    "oversized": 1,
    "too long": 1,
    "malformed": 1,
    "schema": 2,
    "call": 2,
    "response": 1,
}
ROOM = {"type": "object", "properties": {"room": {"enum": ["hall", "attic"]}}, "required": ["room"]}
ROOM |= {"additionalProperties": False}
DEMANDS = {
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": ROOM}}},
    "call": {
        "tools": [{"name": "lamp", "parameters": ROOM}],
        "tool_choice": {"type": "function", "function": {"name": "lamp"}},
    },
}
MALFORMED = [{"messages": 3}, {"messages": [{"role": "x"}]}, {"messages": []}, [], {"tools": [1]}]


class Case(NamedTuple):
    messages: list
    max_tokens: int


def teach_two_versions(folder):
    """The second swaps the answers, so that every reply shows which version gave it."""
    convert(tiny.write_checkpoint(folder / "tiny"), folder / "tiny.cmf", "f32")
    lesson, first, second = tiny.write_lesson(folder), folder / "first.cmf", folder / "second.cmf"
    teach(tiny.teach_config(folder / "tiny.cmf", lesson, first))
    for name in ("examples", "gate_examples"):
        rows = tiny.read_jsonl(lesson[name])
        swapped = [row | {"response": {"n": "s", "s": "n"}[row["response"]]} for row in rows]
        tiny.write_jsonl(lesson[name], swapped)
    teach(tiny.teach_config(first, lesson, second, replace="parcels"))
    return second, lesson["gate_examples"], "parcels"


def make_cases(prompts, count):
    """Half are the task's. Some come after earlier turns, which they share."""
    own, general = [row.prompt for row in read_prompts(prompts)], tiny.short_general_prompts()
    earlier = [*user(general[-1]), {"role": "assistant", "content": general[-2]}]
    texts = (text for pair in zip(cycle(own), general[::7]) for text in pair)
    return [
        Case((earlier if n % 5 == 4 else []) + user(text), (6, 20, 40)[n % 3])
        for n, text in enumerate(islice(texts, count))
    ]


def lone_runs(file, cases):
    lanes = Lanes(file)
    replies = (lanes.run([Conversation.of(case.messages)], case.max_tokens)[0] for case in cases)
    return [(r.decision.target, r.text, r.finish_reason) for r in replies]


def said(answer):
    return answer.route.get("target"), answer.text, answer.finish_reason


class Soak:
    def __init__(self, server, cases, versions):
        self.server, self.cases, self.versions = server, cases, versions
        self.oldest = self.newest = 0
        """The versions of the file that may be answering."""
        self.seeded = [self.sample(number) for number in range(min(len(cases), 8))]
        self.memory = []

    def sample(self, number):
        messages, tokens = self.cases[number]
        settings = {"model": "soak:backbone", "temperature": 1, "seed": number}
        return said(self.server.chat(messages, max_tokens=tokens, **settings))

    def send(self, kind, number):
        """Whether the server did the right thing."""
        server, (messages, tokens), oldest = self.server, self.cases[number], self.oldest
        self.memory.append(server.process.memory_info().rss)
        if kind == "seeded":
            number %= len(self.seeded)
            return self.sample(number) == self.seeded[number] and self.seeded[number][2] is not None
        if kind == "oversized":
            return server.chat(messages, user="x" * BODY_BYTES).status == 413
        if kind == "too long":
            return server.chat(messages, model="soak:backbone", max_tokens=CONTEXT).status == 400
        if kind == "malformed":
            return "invalid_request" in server.fetch(CHAT, MALFORMED[number % len(MALFORMED)])
        if kind in DEMANDS:
            asked = {"model": "soak:backbone", "stream": number % 2 == 0} | DEMANDS[kind]
            answer = server.chat(messages[-1:], **asked)
            texts = [*answer.arguments] if kind == "call" else [answer.text]
            return texts in (['{"room": "hall"}'], ['{"room": "attic"}'])
        if kind == "response":
            asked = {"input": messages, "max_output_tokens": tokens, "temperature": 0}
            items = json.loads(server.fetch("/v1/responses", asked))["output"]
            text = "".join(part["text"] for item in items for part in item["content"])
            return text in [runs[number][1] for runs in self.versions[oldest : self.newest + 1]]
        if kind.startswith("leaves"):
            body = {"messages": messages, "max_tokens": 100, "stream": kind != "leaves"}
            with server.sent(CHAT, body) as connection:
                if kind == "leaves":
                    return time.sleep(number / 1000) is None
                with connection.getresponse() as response:
                    return response.readline().startswith(b"data: ")
        answer = server.chat(messages, max_tokens=tokens, stream=kind == "streamed")
        return said(answer) in [runs[number] for runs in self.versions[oldest : self.newest + 1]]

    def roll_back(self, file, skill):
        before, self.newest = self.server.fetch("/v1/models"), 1
        rollback(file, skill)
        wait_for(lambda: self.server.fetch("/v1/models") != before, "the restored skill")
        self.oldest = 1


def soak(args, folder):
    file, prompts, skill = (
        (args.file, args.prompts, args.rollback) if args.file else teach_two_versions(folder)
    )
    served, cases = shutil.copy(file, folder / "soak.cmf"), make_cases(prompts, args.cases)
    versions = [lone_runs(served, cases)]
    if skill:
        rollback(restored := shutil.copy(file, folder / "restored.cmf"), skill)
        versions.append(lone_runs(restored, cases))
    rng = random.Random(0)
    kinds = rng.choices([*KINDS], [*KINDS.values()], k=args.requests)
    limits = ("--max-context", CONTEXT, "--max-body-bytes", BODY_BYTES, "--cache-mib", 1)
    with cmfjax_server(served, *limits) as server, ThreadPoolExecutor(args.clients) as pool:
        run = Soak(server, cases, versions)
        sent = [pool.submit(run.send, kind, rng.randrange(len(cases))) for kind in kinds]
        if skill:
            sent[len(sent) // 3].exception()
            run.roll_back(served, skill)
        after = args.requests - len(run.memory)
        failed = Counter(
            k for k, s in zip(kinds, sent, strict=True) if s.exception() or not s.result()
        )
        wait_for(
            lambda: "requests_in_flight 0.0" in server.fetch("/metrics"), "every slot to be free"
        )
    fifth = args.requests // 5
    peaks = [max(run.memory[n * fifth : (n + 1) * fifth]) >> 20 for n in range(5)]
    report = {
        "requests": Counter(kinds),
        "wrong_or_lost": failed,
        "cases_that_the_rollback_changes": sum(
            a != b for a, b in zip(versions[0], versions[-1], strict=True)
        ),
        "requests_after_the_swap": after if skill else None,
        "peak_mib_in_each_fifth": peaks,
    }
    flat = peaks[-1] <= MOST_GROWTH * peaks[1]
    return report | {"pass": not failed and flat and (not skill or after > 0)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="a taught file, which is copied")
    parser.add_argument("--prompts", type=Path, help="some that its skill takes")
    parser.add_argument("--rollback", metavar="SKILL", help="one that has replaced another")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--cases", type=int, default=60, help="different requests")
    args = parser.parse_args()
    if bool(args.file) != bool(args.prompts):
        parser.error("--file and --prompts go together")
    configure_jax()
    with tempfile.TemporaryDirectory() as folder:
        report = soak(args, Path(folder))
    print(json.dumps(report, indent=2))
    raise SystemExit(not report["pass"])


if __name__ == "__main__":
    main()
