"""Time `cmfjax serve` beside llama-server, on the same weights and the same greedy requests.

    python -m tools.bench_server base.cmf --labels banking.cmf banking.gate.jsonl

Each client sends its next request as soon as it has a reply, and no prompt is sent twice.
llama-server runs in each unquantised type. The ratio is to the fastest of them.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cmfjax.data import read_prompts
from cmfjax.data.builtin import general_prompts
from cmfjax.data.rows import shuffled
from cmfjax.model import export
from tools.servers import PEERS, as_type, cmfjax_server, llama_server, user
from tools.timing import describe_machine

CONTEXT, CLIENTS = 255, (1, 16)


def _milliseconds(seconds):
    return " | ".join(f"{1000 * value:.0f}" for value in np.percentile(seconds, (50, 95)))


def _measure(name, server, args, loads=CLIENTS):
    """Prints a row for each number of clients, and returns their tokens a second."""
    english = (row.prompt for row in shuffled(general_prompts()) if row.lang == "en")
    prompts, rates = (f"{text} Answer at length." for text in english), {}

    def ask(text):
        return server.chat(user(text), max_tokens=args.tokens, stream=True)

    ask(next(prompts))
    for clients in loads:
        texts = [next(prompts) for _ in range(args.rounds * max(clients, 2))]
        start, used = time.perf_counter(), server.cpu_seconds()
        with ThreadPoolExecutor(clients) as pool:
            answers = [*pool.map(ask, texts)]
        seconds, used = time.perf_counter() - start, server.cpu_seconds() - used
        if not all(answer.finish_reason and answer.text for answer in answers):
            raise SystemExit(f"{name} did not answer every request")
        tokens = sum(answer.tokens for answer in answers)
        rates[clients], first = tokens / seconds, _milliseconds([a.first_seconds for a in answers])
        cells = (name, clients, f"{rates[clients]:.0f}", first, f"{1000 * used / tokens:.1f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return rates


def throughput(args):
    print("| Server | Clients | Tokens/s | First token, ms: median | 95th | CPU ms a token |")
    print("| --- " * 6 + "|")
    ours, theirs = {}, []
    for precision in args.precisions:
        with cmfjax_server(args.file, "--max-context", CONTEXT, "--precision", precision) as server:
            ours[precision] = _measure(f"cmfjax {precision}", server, args)
    with cmfjax_server(args.file, "--max-context", CONTEXT, "--path", "single") as server:
        _measure("cmfjax f32, `--path single`", server, args, CLIENTS[:1])
    with tempfile.TemporaryDirectory() as folder:
        export(args.file, folder + "/gguf", format="gguf")
        for kind in args.types:
            file = as_type(args.peers, Path(folder, "gguf/model.gguf"), kind)
            flags = ("--parallel", max(CLIENTS), "--ctx-size", max(CLIENTS) * (CONTEXT + 1))
            with llama_server(args.peers, file, *flags) as server:
                theirs.append(_measure(f"llama-server {kind}", server, args))
    for precision, rates in ours.items():
        ratios = (f"{rates[n] / max(peer[n] for peer in theirs):.2f} with {n}" for n in CLIENTS)
        print(f"cmfjax {precision} over the fastest llama-server:", ", ".join(ratios))


def label_latency(args):
    file, prompts = args.labels
    texts = [row.prompt for row in shuffled(read_prompts(prompts))][: 50 * args.rounds]
    with cmfjax_server(file, "--max-context", CONTEXT) as server:
        used = server.cpu_seconds()
        answers = [server.chat(user(text), max_tokens=1) for text in texts]
        used = (server.cpu_seconds() - used) / len(texts)
    if not (seconds := [a.seconds for a in answers if a.status == 200 and not a.tokens]):
        raise SystemExit(f"no label skill of {file} answered any of {prompts}")
    print(f"Labels for {len(seconds)} of {len(texts)} prompts, ms: median | 95th:", end=" ")
    print(f"{_milliseconds(seconds)}; {1000 * used:.0f} ms of CPU a request")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="a .cmf file with no skill")
    parser.add_argument("--labels", type=Path, nargs=2, metavar=("FILE", "PROMPTS"))
    parser.add_argument("--precisions", nargs="+", default=("f32", "bf16"))
    parser.add_argument("--types", nargs="+", default=("BF16", "F16", "F32"))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2, help="requests from each client")
    parser.add_argument("--peers", type=Path, default=PEERS, help="where `make` installed them")
    args = parser.parse_args()
    if not (args.file or args.labels):
        parser.error("name a file, or --labels, or both")
    print(describe_machine())
    if args.file:
        throughput(args)
    if args.labels:
        label_latency(args)


if __name__ == "__main__":
    main()
