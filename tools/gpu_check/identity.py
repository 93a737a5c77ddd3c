"""Bit identity: a prompt's logits under any load, and in another process that compiles afresh."""

import hashlib
from dataclasses import replace
from functools import partial

import numpy as np

from cmfjax.cli.runtime import configure_jax
from cmfjax.engine import Request
from cmfjax.engine.generation import greedy_logits, logits
from cmfjax.engine.paths import describe_path
from cmfjax.kernels import dispatch

from .models import random_adapter, random_model
from .shapes import random_ids, shape

_STEPS = 2


def _digests(model, prompts):
    found = dict(greedy_logits(model, prompts, _STEPS))
    if not all(np.isfinite(values).all() for values in found.values()):
        raise ArithmeticError("some logits are not finite")
    return [hashlib.sha256(found[index].data).hexdigest() for index in range(len(prompts))]


def _compare_batches(name, precision, layers, count, longest):
    config = shape(name, layers)
    model = random_model(config, precision)
    lengths = np.linspace(4, longest, count, dtype=int)
    rows = zip(random_ids(config, count, longest), lengths, strict=True)
    prompts = [ids[:length] for ids, length in rows]
    together, sample = _digests(model, prompts), range(0, count, max(count // 4, 1))
    same = {
        "same_beside_others": _digests(model, prompts[::-3]) == together[::-3],
        "same_alone": all(_digests(model, [prompts[i]]) == [together[i]] for i in sample),
    }
    return same | {
        "pass": all(same.values()),
        "sha256": hashlib.sha256("".join(together).encode()).hexdigest(),
        "path": describe_path(model.config),
    }


def check(models, **sizes):
    configure_jax()
    for name, precision in models:
        yield f"{name} in {precision}", partial(_compare_batches, name, precision, **sizes)


def _compare_load(model, impl, count, tokens, rehearse):
    """Among adapters' rows and after a shared prefix, against cold, alone and for more tokens."""
    model = replace(model, config=replace(model.config, kernels=impl))
    models = {None: model} | {name: random_adapter(model, seed) for seed, name in enumerate("ab")}
    opening, *rows = random_ids({"vocab_size": model.config.vocab}, 1 + count, 70)
    requests = [
        Request(
            [*opening, *ids[: 1 + 7 * n % 70]], 1 + n % tokens, [*models][n % 3], with_logits=True
        )
        for n, ids in enumerate(rows)
    ]

    def same_alone(index):
        request = replace(requests[index], max_tokens=tokens + 1)
        [(_, alone)] = logits({request.lane: models[request.lane]}, [request], None)
        loaded = together[index]
        return np.isfinite(alone).all() and alone[: len(loaded)].tobytes() == loaded.tobytes()

    with dispatch.stand_in("interpret" if rehearse else None):
        together = dict(logits(models, requests, None))
        checked = range(count - 1, -1, -1)[:6]
        differing = [index for index in checked if not same_alone(index)]
        path = describe_path(model.config)
    return {"pass": not differing, "checked": len(checked), "differing": differing, "path": path}


def under_load(name, **sizes):
    configure_jax()
    model = random_model(shape(name), "bf16")
    for impl in ("xla", "pallas"):
        yield impl, partial(_compare_load, model, impl, **sizes)
