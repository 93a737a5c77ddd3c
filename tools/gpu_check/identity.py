"""Bit identity: a prompt's logits in any batch, and in another process that compiles afresh."""

import hashlib
from functools import partial

import numpy as np

from cmfjax.cli.runtime import configure_jax
from cmfjax.engine.generation import greedy_logits
from cmfjax.engine.paths import describe_path

from .models import random_model
from .shapes import random_ids, shape

_STEPS = 2


def _digests(model, prompts):
    logits = dict(greedy_logits(model, prompts, _STEPS))
    if not all(np.isfinite(values).all() for values in logits.values()):
        raise ArithmeticError("some logits are not finite")
    return [hashlib.sha256(logits[index].data).hexdigest() for index in range(len(prompts))]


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
