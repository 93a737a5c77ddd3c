"""Time `cmfjax serve` beside llama-server, on the same weights and the same greedy requests.

    python -m tools.benchmarks.server base.cmf --labels banking.cmf banking.gate.jsonl

Each client sends its next request as soon as it has a reply, and no server gets a prompt twice.
The servers take turns in every round, and the figures are medians over the rounds. llama-server
runs in each unquantised type, and a ratio is to the fastest of them.
"""

import argparse
import os
import resource
import shutil
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from unittest import mock

import numpy as np

from cmfjax.data import read_prompts
from cmfjax.data.builtin import general_prompts
from cmfjax.data.rows import shuffled
from cmfjax.gates import skill_gate
from cmfjax.model import export
from cmfjax.routing import fit_router
from tools.checks.exports import add_seeded_skill
from tools.support.servers import PEERS, as_type, cmfjax_server, llama_server, user
from tools.support.timing import describe_machine

CONTEXT, CLIENTS, SKILLS = 255, (1, 16), ("a", "b", "c")


def _milliseconds(seconds):
    return " | ".join(f"{1000 * value:.0f}" for value in np.percentile(seconds, (50, 95)))


def _prompts():
    english = (row.prompt for row in shuffled(general_prompts()) if row.lang == "en")
    return (f"{text} Answer at length." for text in english)


def _load(server, models, texts, clients, tokens):
    """Tokens a second, and each request's seconds to its first."""

    def ask(text, model):
        pinned = {"model": model} if model else {}
        return server.chat(user(text), max_tokens=tokens, stream=True, **pinned)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = [*pool.map(ask, texts, cycle(models))]
    if not all(answer.finish_reason for answer in answers):
        raise SystemExit("a server did not answer every request")
    rate = sum(answer.tokens for answer in answers) / (time.perf_counter() - start)
    return rate, [answer.first_seconds for answer in answers if answer.text]


def _in_turns(sides, loads, args):
    """`sides` name a server and the models to ask. Prints a table, and returns the median rates."""
    prompts, rates, firsts = _prompts(), defaultdict(list), defaultdict(list)
    for round_number in range(1 + args.rounds):
        for clients in loads:
            count = 3 * clients if round_number else clients
            texts = [*islice(prompts, count)]
            for name, (server, models) in sides.items():
                # Two sides may be one server, which would remember the other's prompts.
                own = [*islice(prompts, count)] if any(models) else texts
                rate, first = _load(
                    server, models, own, clients, args.tokens if round_number else 4
                )
                rates[name, clients] += [rate] * bool(round_number)
                firsts[name, clients] += first * bool(round_number)
    print("| Server | Clients | Tokens/s | Its range | First token, ms: median | 95th |")
    print("| --- " * 6 + "|")
    for (name, clients), own in rates.items():
        spread, first = f"{min(own):.0f} to {max(own):.0f}", _milliseconds(firsts[name, clients])
        print(f"| {name} | {clients} | {np.median(own):.0f} | {spread} | {first} |", flush=True)
    return {key: np.median(own) for key, own in rates.items()}


def cold_start(args):
    """It comes first, as the peak is that of all the processes which this one has started."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        start = time.perf_counter()
        with cmfjax_server(args.file) as server:
            server.chat(user("Who wrote Hamlet?"), max_tokens=16)
            seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"From a cold start, 16 tokens after {seconds:.1f} s, in {peak / 1e9:.2f} GB", flush=True)


def throughput(args):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        export(args.file, folder + "/gguf", format="gguf")
        servers = {
            f"cmfjax {precision}": cmfjax_server(args.file, "--precision", precision)
            for precision in args.precisions
        }
        for kind in args.types:
            file = as_type(args.peers, Path(folder, "gguf/model.gguf"), kind)
            flags = ("--parallel", max(CLIENTS), "--ctx-size", max(CLIENTS) * (CONTEXT + 1))
            servers[f"llama-server {kind}"] = llama_server(args.peers, file, *flags)
        sides = {name: (stack.enter_context(server), [None]) for name, server in servers.items()}
        rates = _in_turns(sides, args.clients, args)
    for precision in args.precisions:
        for clients in args.clients:
            best = max(rates[f"llama-server {kind}", clients] for kind in args.types)
            ratio = rates[f"cmfjax {precision}", clients] / best
            print(
                f"cmfjax {precision} over the fastest llama-server, {clients} at once: {ratio:.2f}"
            )


def skills(args):
    """Seeded skills of rank 16 on every projection. Requests pin their lanes."""
    with tempfile.TemporaryDirectory() as folder:
        file, prompts = shutil.copy(args.file, Path(folder, "m.cmf")), _prompts()
        general = [*islice(prompts, 40)]
        for name in SKILLS:
            add_seeded_skill(file, name, rank=16, size=0.002)
            fit_router(file, name, [f"{name}{n} {name * 3}" for n in range(24)], general)
        for name in SKILLS:
            skill_gate(file, name, [{"status": "measured"}], "active", allow_unmeasured=True)
        with cmfjax_server(file, "--precision", args.precisions[0]) as server:
            lanes = [f"m:{lane}" for lane in ("backbone", *SKILLS)]
            sides = {"backbone": (server, lanes[:1]), "and three skills": (server, lanes)}
            alone, mixed = _in_turns(sides, CLIENTS[-1:], args).values()
    print(f"The backbone and three skills, over the backbone alone: {mixed / alone:.2f}")


def label_latency(args):
    file, prompts = args.labels
    texts = [row.prompt for row in shuffled(read_prompts(prompts))][:200]
    with cmfjax_server(file, "--max-context", CONTEXT) as server:
        used = server.cpu_seconds()
        answers = [server.chat(user(text), max_tokens=1) for text in texts]
        used = (server.cpu_seconds() - used) / len(texts)
    if not (seconds := [a.seconds for a in answers if a.status == 200 and not a.tokens]):
        raise SystemExit(f"no label skill of {file} answered any of {prompts}")
    print(f"Labels for {len(seconds)} of {len(texts)} prompts, ms: median | 95th:", end=" ")
    print(f"{_milliseconds(seconds)}; {1000 * used:.0f} ms of CPU a request")


PARTS = {"start": cold_start, "throughput": throughput, "skills": skills}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="a .cmf file with no skill")
    parser.add_argument("--labels", type=Path, nargs=2, metavar=("FILE", "PROMPTS"))
    parser.add_argument("--precisions", nargs="+", default=("f32", "bf16"))
    parser.add_argument("--types", nargs="+", default=("BF16", "F16", "F32"))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="of three requests from each client")
    parser.add_argument("--clients", type=int, nargs="+", default=CLIENTS)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", type=Path, default=PEERS, help="where `make` installed them")
    args = parser.parse_args()
    if not (args.file or args.labels):
        parser.error("name a file, or --labels, or both")
    print(describe_machine())
    for name, measure in PARTS.items():
        if args.file and name in args.only:
            measure(args)
    if args.labels:
        label_latency(args)


if __name__ == "__main__":
    main()
