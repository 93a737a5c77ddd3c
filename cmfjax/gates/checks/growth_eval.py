"""Which prompts a grown expert touches, and how far it moves them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax._numeric.stats import upper95
from cmfjax.cmf.kinds.experts import Growth
from cmfjax.data import Row
from cmfjax.engine.generation import greedy_logits
from cmfjax.engine.reading import token_states
from cmfjax.model import Model
from cmfjax.model.loading import Loader
from cmfjax.model.settings import Settings

_PROMPTS_AT_ONCE = 32


def growth_eval(file: cmf.CmfFile, rows: Sequence[Row], growth: Growth, max_tokens: int) -> Json:
    """One item of the report's `modes`. The growth must mount at least one expert.

    A prompt is a hit if a grown expert wins any of its positions, or of `max_tokens` greedy ones.
    """
    model = Loader(file, replace(Settings.for_gates(), growth=growth)).load()
    assert model.config.moe is not None
    prompts = [model.frame.encode_prompt(row.request) for row in rows]
    replies = {
        i: logits.argmax(1).tolist() for i, logits in greedy_logits(model, prompts, max_tokens)
    }
    fed = [prompt + replies[index][:-1] for index, prompt in enumerate(prompts)]
    owners = {
        layer: mounted
        for layer in range(model.config.layers)
        if (mounted := growth.mounted(file.header, layer))
    }
    chosen = token_states(model, fed, "moe_router_indices", owners)
    touched: list[set[tuple[int, str]]] = [set() for _ in rows]
    for layer, mounted in owners.items():
        for index, experts in enumerate(chosen[layer]):
            grown = np.unique(experts).astype(int) - model.config.moe.experts
            touched[index] |= {(layer, mounted[n][0]) for n in grown if n >= 0}
    hits = [index for index, places in enumerate(touched) if places]

    def tally(indices: Sequence[int]) -> Json:
        n, count = len(indices), sum(bool(touched[index]) for index in indices)
        return {
            "n": n,
            "hits": count,
            "no_hit": n - count,
            "hit_rate": count / n,
            "hit_upper95": upper95(count, n),
        }

    def tally_by(field: str) -> Json:
        values = [getattr(row, field) for row in rows]
        return {
            value: tally([i for i, v in enumerate(values) if v == value])
            for value in sorted(set(values))
        }

    trunk = Loader(file, replace(Settings.for_gates(), growth=Growth("off"))).load()
    return tally(range(len(rows))) | {
        "shell": "on" if growth.shell else "off",
        "per_layer": dict(
            Counter(str(layer) for places in touched for layer in {p[0] for p in places})
        ),
        "per_record": dict(Counter(name for places in touched for name in {p[1] for p in places})),
        "per_src": tally_by("src"),
        "per_lang": tally_by("lang"),
        "no_hit_indices": [index for index, places in enumerate(touched) if not places],
        "hit_divergence": _divergence(trunk, model, [prompts[i] for i in hits], max_tokens)
        if hits
        else None,
    }


def _divergence(trunk: Model, grown: Model, prompts: Sequence[Sequence[int]], steps: int) -> Json:
    """G2 leaves out exactly these prompts, so their change is reported here.

    Logits are compared up to the first token on which the two replies part.
    """
    largest, divergences, changed = 0.0, [], 0
    for before, after in _side_by_side(trunk, grown, prompts, steps):
        parted = np.flatnonzero(before.argmax(1) != after.argmax(1))
        common, changed = slice(parted[0] + 1 if len(parted) else None), changed + bool(len(parted))
        largest = max(largest, float(np.abs(before[common] - after[common]).max()))
        old, new = log_softmax(before[common], 1), log_softmax(after[common], 1)
        divergences.append(float((np.exp(old) * (old - new)).sum(1).mean()))
    return {
        "replies_changed": changed,
        "max_abs_diff": largest,
        "mean_kl": float(np.mean(divergences)),
    }


def _side_by_side(
    trunk: Model, grown: Model, prompts: Sequence[Sequence[int]], steps: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A few prompts at a time, since each model finishes them in an order of its own."""
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        some = prompts[start : start + _PROMPTS_AT_ONCE]
        before = dict(greedy_logits(trunk, some, steps))
        yield from ((before[index], after) for index, after in greedy_logits(grown, some, steps))
