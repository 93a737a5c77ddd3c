"""Prefill and single-sequence decoding against transformers, in float32, in one run.

    make peers && .venv/bin/python tools/bench_forward.py

The two sides take turns, and each keeps its best round. transformers gets its prompts sorted by
length, at its best batch size, and projects only the last position to the vocabulary.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from timing import best_seconds, describe_machine

from cmfjax.data.builtin import general_prompts
from cmfjax.model import convert, generate, load

DECODED_TOKENS = 40


def peer_prefill(peer, prompts, batch_size):
    ordered = sorted(prompts, key=len)
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        width = len(batch[-1])
        tokens = torch.tensor([[0] * (width - len(ids)) + ids for ids in batch])
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in batch])
        peer(tokens, attention_mask=mask, logits_to_keep=1).logits.argmax(-1)


def peer_decode(peer, prompt):
    tokens = torch.tensor([prompt])
    output = peer.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=DECODED_TOKENS,
        do_sample=False,
    )
    return output[0, len(prompt) :].tolist()


def report(work, tokens, seconds):
    ours, theirs = seconds.pop("cmfjax"), min(seconds.values())
    print(
        f"| {work} | {tokens / ours:.0f} | {tokens / theirs:.0f} | {theirs / ours:.2f} |",
        flush=True,
    )


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        convert(args.model, Path(folder) / "model.cmf")
        model = load(Path(folder) / "model.cmf")
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    texts = [row.prompt for row in general_prompts() if row.lang == "en"]
    print(describe_machine(torch, transformers))
    print("| Tokens a second | cmfjax | transformers | Ratio |\n| --- | --- | --- | --- |")

    ids = model.frame.encode(" ".join(texts))
    workloads = {
        "Prefill, 32 prompts of 64 tokens": [ids[64 * n : 64 * (n + 1)] for n in range(32)],
        "Prefill, 256 built-in prompts": [model.frame.encode_prompt(t) for t in texts[::6][:256]],
    }
    for work, prompts in workloads.items():
        runs = {"cmfjax": lambda prompts=prompts: generate(model, prompts, 1)}
        runs |= {n: lambda n=n, prompts=prompts: peer_prefill(peer, prompts, n) for n in (8, 32)}
        report(work, sum(map(len, prompts)), best_seconds(runs, args.rounds))

    prompt = model.frame.encode_prompt("Write a long story about a dragon.")
    runs = {
        "cmfjax": lambda: generate(model, [prompt], DECODED_TOKENS, path="single")[0],
        "transformers": lambda: peer_decode(peer, prompt),
    }
    reply = runs["cmfjax"]()
    if reply != runs["transformers"]():
        raise SystemExit("the two sides decoded different tokens")
    report("Decoding, 1 sequence, prefill included", len(reply), best_seconds(runs, args.rounds))


if __name__ == "__main__":
    main()
