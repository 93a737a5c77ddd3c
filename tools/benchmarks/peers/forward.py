"""Prefill and decoding, with every program at its fastest unquantised setting.

A short trial chooses between float32 and bfloat16 for cmfjax and for transformers. llama.cpp runs
in each of its three types. One row holds both sides to float32.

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

from cmfjax._numeric.streams import overlapped
from cmfjax.data.builtin import general_prompts
from cmfjax.model import generate, load
from cmfjax.model.linear.dense import Dense
from cmfjax.model.linear.streamed import Streamed, for_one_token
from tools.support.timing import best_seconds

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


@partial(jax.jit, static_argnums=2)
def _products(matrices, inputs, precision):
    return [matrix(x, precision) for matrix, x in zip(matrices, inputs, strict=True)]


def _only_products(parts, tokens, precision):
    """A function that does the matrix products of `parts` of a model, and nothing else."""
    ones = cache(lambda width: jnp.ones((tokens, width)))
    groups = [_matrices(part) for part in parts]
    inputs = [[ones(matrix.rows(jnp.arange(1)).shape[1]) for matrix in group] for group in groups]

    def run():
        for pair in zip(groups, inputs, strict=True):
            products = _products(*pair, precision)
        return products

    return run


def _fastest(bench, ours, theirs):
    """cmfjax's precision and model, and transformers', from a trial of each function."""
    chosen = []
    for run, models in ((ours, bench.ours_by_precision), (theirs, bench.transformers_by_precision)):
        seconds = best_seconds({name: partial(run, model) for name, model in models.items()}, 2)
        best = min(seconds, key=seconds.get)
        chosen += [best, models[best]]
    return chosen


def _prefill_rates(bench, model, peer, prompts):
    runs = {size: partial(_peer_prefill, peer, prompts, size) for size in (8, 32)}
    seconds = best_seconds(runs | {"ours": partial(generate, model, prompts, 1)}, bench.args.rounds)
    tokens = sum(map(len, prompts))
    return tokens / seconds.pop("ours"), tokens / min(seconds.values())


def prefill(bench):
    frame, texts = bench.ours.frame, _english()
    ids = frame.encode(" ".join(texts))
    unrelated = [ids[64 * n : 64 * (n + 1)] for n in range(32)]
    precision, model, its_precision, peer = _fastest(
        bench, lambda m: generate(m, unrelated[:8], 1), lambda p: _peer_prefill(p, unrelated[:8], 8)
    )
    others = bench.best_llama_rate("64,512", 0) | {
        "cortiq": bench.cortiq_rates(256, 2)["prefill_tok_s"]
    }
    work = "Prefill, 32 runs of 64 tokens"
    workloads = {
        "Prefill, 256 built-in prompts": [frame.encode_prompt(t) for t in texts[::6][:256]],
        work: unrelated,
    }
    for name, prompts in workloads.items():
        ours, theirs = _prefill_rates(bench, model, peer, prompts)
        yield Row(name, ours, {f"transformers {its_precision}": theirs} | others, setting=precision)
    ours, theirs = _prefill_rates(bench, bench.ours, bench.transformers, unrelated)
    yield Row(f"{work}, float32", ours, {"transformers f32": theirs}, setting="f32")

    products = _only_products(model.weights.layers, PRODUCT_ROWS, model.config.precision)
    tokens = sum(map(len, unrelated))
    runs = {
        "ours": partial(generate, model, unrelated, 1),
        "products": lambda: list(overlapped(lambda _: products(), range(tokens // PRODUCT_ROWS))),
    }
    ours, limit = (tokens / s for s in best_seconds(runs, bench.args.rounds).values())
    yield Row(f"{work}, arithmetic", ours, {"its matrix products alone": limit}, setting=precision)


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


def _decode(model, prompts, count):
    return generate(_endless(model), prompts, count, rows=1 if len(prompts) == 1 else None)


def decoding(bench):
    story = [bench.ours.frame.encode_prompt(STORY)]
    if _decode(bench.ours, story, DECODED) != _peer_decode(bench.transformers, story, DECODED):
        raise SystemExit("in float32, cmfjax and transformers decoded different tokens")
    precision, model, its_precision, peer = _fastest(
        bench, lambda m: _decode(m, story, 16), lambda p: _peer_decode(p, story, 16)
    )
    decoders = {
        "ours": partial(_decode, model, story),
        "packed": partial(_decode, load(bench.cmf_file("q8"), packed=True), story),
        "peer": partial(_peer_decode, peer, story),
    }
    rates, one = _decoding_rates(bench, decoders, 1), "Decoding, 1 sequence"
    row = partial(Row, ours=rates["ours"], setting=precision)
    yield row(f"{one}, Python peer", peers={f"transformers {its_precision}": rates["peer"]})
    cortiq = {"cortiq": bench.cortiq_rates(len(story[0]), DECODED)["decode_tok_s_steady"]}
    yield row(f"{one}, native peers", peers=bench.best_llama_rate(0, DECODED) | cortiq)
    limit = {"bandwidth limit": _bandwidth_limit(model)}
    yield row(f"{one}, memory", peers=limit)
    weights = for_one_token(model.weights)
    parts = [*weights.layers, weights.head or weights.embedding]
    seconds = best_seconds({0: _only_products(parts, 1, model.config.precision)}, 20)[0]
    yield row(f"{one}, its products alone", ours=1 / seconds, peers=limit)
    eight_bit = {"llama.cpp Q8_0": bench.llama_rate("Q8_0", 0, DECODED)}
    yield Row(f"{one}, 8-bit", rates["packed"], eight_bit, setting="q8")

    ids = bench.ours.frame.encode(" ".join(_english()))
    prompts = [ids[16 * n : 16 * (n + 1)] for n in range(16)]
    precision, model, its_precision, peer = _fastest(
        bench, lambda m: _decode(m, prompts, 33), lambda p: _peer_decode(p, prompts, 33)
    )
    decoders = {
        "ours": partial(_decode, model, prompts),
        "peer": partial(_peer_decode, peer, prompts),
    }
    rates = _decoding_rates(bench, decoders, len(prompts))
    peers = {f"transformers {its_precision}": rates["peer"]}
    yield Row("Decoding, 16 sequences", rates["ours"], peers, setting=precision)
