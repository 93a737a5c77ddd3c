"""Prefill and decoding, with float32 arithmetic on every side.

cmfjax and transformers take turns, and each keeps its best round. transformers gets its prompts
sorted by length, at the better of two batch sizes, and projects only the last position. llama.cpp
and cortiq report the rates of their own benchmarks, which pay for no padding.
"""

from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import torch

from cmfjax.data.builtin import general_prompts
from cmfjax.model import generate, load
from cmfjax.model.linear.dense import Dense
from cmfjax.model.linear.streamed import Streamed, for_one_token
from cmfjax.overlap import overlapped
from tools.timing import best_seconds

from .table import Row

DECODED, PRODUCT_ROWS = 64, 512
STORY = "Write a long story about a dragon."


@torch.inference_mode()
def _peer_prefill(peer, prompts, batch_size):
    ordered = sorted(prompts, key=len)
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        width = len(batch[-1])
        tokens = torch.tensor([[0] * (width - len(ids)) + ids for ids in batch])
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in batch])
        peer(tokens, attention_mask=mask, logits_to_keep=1).logits.argmax(-1)


@torch.inference_mode()
def _peer_decode(peer, prompts, count):
    tokens = torch.tensor(prompts)
    mask, settings = torch.ones_like(tokens), {"do_sample": False, "eos_token_id": None}
    output = peer.generate(tokens, attention_mask=mask, max_new_tokens=count, **settings)
    return output[:, tokens.shape[1] :].tolist()


def _endless(model):
    return replace(model, frame=SimpleNamespace(stop_ids=(-1,)))


def _english():
    return [row.prompt for row in general_prompts() if row.lang == "en"]


def _matrices(tree):
    def is_matrix(node):
        return isinstance(node, Dense | Streamed)

    return list(filter(is_matrix, jax.tree.leaves(tree, is_leaf=is_matrix)))


@jax.jit
def _products(matrices, inputs):
    return [matrix(x, "highest") for matrix, x in zip(matrices, inputs, strict=True)]


def _only_products(parts, tokens):
    """A function that does the matrix products of `parts` of a model, and nothing else."""
    ones = cache(lambda width: jnp.ones((tokens, width)))
    groups = [_matrices(part) for part in parts]
    inputs = [[ones(matrix.rows(jnp.arange(1)).shape[1]) for matrix in group] for group in groups]

    def run():
        for pair in zip(groups, inputs, strict=True):
            products = _products(*pair)
        return products

    return run


def prefill(bench):
    model, peer, texts = bench.ours, bench.transformers, _english()
    ids = model.frame.encode(" ".join(texts))
    others = {
        "llama.cpp": bench.llama_rate("f32", "64,512", 0),
        "cortiq": bench.cortiq_rates(256, 2)["prefill_tok_s"],
    }
    workloads = {
        "Prefill, 256 built-in prompts": [model.frame.encode_prompt(t) for t in texts[::6][:256]],
        "Prefill, 32 runs of 64 tokens": [ids[64 * n : 64 * (n + 1)] for n in range(32)],
    }
    for work, prompts in workloads.items():
        runs = {}
        for size in (8, 32):  # cmfjax runs as often as its peer does
            runs["ours", size] = partial(generate, model, prompts, 1)
            runs["peer", size] = partial(_peer_prefill, peer, prompts, size)
        seconds, tokens = best_seconds(runs, bench.args.rounds), sum(map(len, prompts))
        ours, theirs = (tokens / min(seconds[s, 8], seconds[s, 32]) for s in ("ours", "peer"))
        yield Row(work, ours, {"transformers": theirs} | others, 1.3)

    products = _only_products(model.weights.layers, PRODUCT_ROWS)
    batches = range(tokens // PRODUCT_ROWS)
    runs = {
        "ours": partial(generate, model, prompts, 1),
        "products": lambda: list(overlapped(lambda _: products(), batches)),
    }
    ours, limit = (tokens / s for s in best_seconds(runs, bench.args.rounds).values())
    yield Row(f"{work}, arithmetic", ours, {"its matrix products alone": limit})


def _decoding_rates(bench, decoders, sequences):
    """Tokens a second after the first, which belongs to the prefill."""
    runs = {(name, n): partial(run, n) for name, run in decoders.items() for n in (1, DECODED)}
    seconds = best_seconds(runs, bench.args.rounds)
    return {
        name: sequences * (DECODED - 1) / (seconds[name, DECODED] - seconds[name, 1])
        for name in decoders
    }


def _bandwidth_limit(model):
    """Tokens a second if decoding did nothing but read its weights once."""
    read = sum(leaf.nbytes for leaf in jax.tree.leaves(for_one_token(model.weights)))
    ours, theirs = jnp.ones(read // 4), torch.ones(read // 4)
    runs = {"xla": ours.sum, "torch": lambda: float(theirs.sum())}
    return 1 / min(best_seconds(runs, 10).values())


def decoding(bench):
    model, peer = _endless(bench.ours), bench.transformers
    packed = _endless(load(bench.cmf_file("q8"), packed=True))
    prompt = bench.ours.frame.encode_prompt(STORY)
    decoders = {
        "ours": partial(generate, model, [prompt], path="single"),
        "packed": partial(generate, packed, [prompt], path="single"),
        "transformers": partial(_peer_decode, peer, [prompt]),
    }
    if decoders["ours"](DECODED) != decoders["transformers"](DECODED):
        raise SystemExit("cmfjax and transformers decoded different tokens")
    rates = _decoding_rates(bench, decoders, 1)
    peers = {
        "llama.cpp": bench.llama_rate("f32", 0, DECODED),
        "cortiq": bench.cortiq_rates(len(prompt), DECODED)["decode_tok_s_steady"],
    }
    one = "Decoding, 1 sequence"
    yield Row(f"{one}, Python peer", rates["ours"], {"transformers": rates["transformers"]}, 2.0)
    yield Row(f"{one}, native peers", rates["ours"], peers, 1.0)
    limit = {"bandwidth limit": _bandwidth_limit(model)}
    yield Row(f"{one}, memory", rates["ours"], limit, 0.8)
    weights = for_one_token(model.weights)
    products = _only_products([*weights.layers, weights.head or weights.embedding], 1)
    yield Row(f"{one}, its products alone", 1 / best_seconds({0: products}, 20)[0], limit)
    eight_bit = {"llama.cpp Q8_0": bench.llama_rate("q8", 0, DECODED)}
    yield Row(f"{one}, 8-bit", rates["packed"], eight_bit, 0.8)

    ids = bench.ours.frame.encode(" ".join(_english()))
    prompts = [ids[16 * n : 16 * (n + 1)] for n in range(16)]
    decoders = {
        "ours": partial(generate, model, prompts),
        "transformers": partial(_peer_decode, peer, prompts),
    }
    rates = _decoding_rates(bench, decoders, len(prompts))
    yield Row("Decoding, 16 sequences", rates.pop("ours"), rates, 1.3)
