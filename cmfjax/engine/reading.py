"""Hidden states of given tokens, from the prompt program: for the router, and for scoring."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from cmfjax._numeric.streams import overlapped
from cmfjax.engine import scheduler
from cmfjax.engine.lanes import LaneWeights
from cmfjax.engine.pages import prefix_names
from cmfjax.engine.scheduler import Entry, Plan, Schedule
from cmfjax.engine.shapes import Shapes
from cmfjax.engine.state import empty_state, least_pages
from cmfjax.model.loading import Model
from cmfjax.model.nn.forward import Tokens, check_prompts
from cmfjax.trace import taps

_STEPS_A_BATCH = 16
States = dict[int, np.ndarray]


def read(
    model: Model,
    prompts: Sequence[Tokens],
    layers: Sequence[int],
    starts: Sequence[int] | None = None,
    stage: str | None = None,
) -> Iterator[tuple[int, States]]:
    """Each prompt's index and, by layer, its `[tokens, stream]` from the prompt's start on.

    Prompts come in no particular order. Layer -1 gives the embeddings. With a `stage`, it is that
    tap's values in each layer.
    """
    check_prompts(model.config, prompts)
    model = model.on_one_device() if stage else model
    shapes = Shapes.of(model.config.max_positions, devices=model.config.layout.count)
    lanes = LaneWeights({None: model}, shapes)
    asked = zip(prompts, starts or [0] * len(prompts), strict=True)
    entries = [
        Entry(index, tuple(map(int, ids)), 0, lanes.lanes[None], read_from=start)
        for index, (ids, start) in enumerate(asked)
    ]
    each = map if stage else overlapped  # a capture belongs to one thread
    for found in each(partial(_read_batch, lanes, layers, stage), _batches(entries, shapes)):
        yield from found.items()


def token_states(
    model: Model, prompts: Sequence[Tokens], stage: str, layers: Collection[int]
) -> dict[int, list[np.ndarray]]:
    """By layer, each prompt's `[tokens, width]` values of a stage that has one row a token."""
    found = dict(read(model, prompts, [*layers], stage=stage))
    return {layer: [found[index][layer] for index in range(len(prompts))] for layer in layers}


def _batches(entries: Sequence[Entry], shapes: Shapes) -> Iterator[list[Entry]]:
    """In the order of their tokens, so that like beginnings meet."""
    batch: list[Entry] = []
    tokens, most, known = 0, _STEPS_A_BATCH * shapes.groups * shapes.group_tokens, set[bytes]()
    for entry in sorted(entries, key=lambda entry: entry.ids):
        names = {*prefix_names(None, entry.ids[: entry.read_from], shapes.page)}
        new, known = len(entry.ids) - len(names & known) * shapes.page, names
        if batch and tokens + new > most:
            yield batch
            batch, tokens = [], 0
        # The first prompt runs whole in any batch, so only what follows it is counted.
        tokens += new * bool(batch)
        batch.append(entry)
    yield from [batch] if batch else []


def _read_batch(
    lanes: LaneWeights, layers: Sequence[int], stage: str | None, entries: Sequence[Entry]
) -> dict[int, States]:
    """All steps go through a layer before the next, so like layers can use one pool in turn."""
    config, shapes = lanes.config, lanes.shapes
    pages = least_pages(shapes, max(entry.length for entry in entries))
    plans = _plans(entries, shapes, pages)
    kinds = dict.fromkeys(config.kinds)
    state = empty_state(config, shapes, pages, kinds)
    held, pools, passes, hidden = state.tokens, dict(zip(kinds, state.layers, strict=True)), [], []
    for plan in plans:
        begun, embedded, held = lanes.begin(plan, held)
        passes.append(begun)
        hidden.append(embedded)
    outputs: dict[int, Any] = {}
    with taps.capture([stage], layers) if stage else nullcontext() as captured:
        for index in range(-1, max(layers) + 1):
            for n, begun in enumerate(passes if index >= 0 else ()):
                kind = config.kinds[index]
                hidden[n], pools[kind] = begun.layer(index, hidden[n], pools[kind])
            outputs |= {index: [*hidden]} if index in layers else {}
    if stage and captured:
        outputs = {layer: captured.calls[layer, stage] for layer in layers}
    found: dict[int, States] = defaultdict(dict)
    for layer, steps in config.layout.fetch(outputs).items():
        for number, states in _by_prompt(plans, steps).items():
            found[number][layer] = states
    return found


def _plans(entries: Sequence[Entry], shapes: Shapes, pages: int) -> list[Plan]:
    schedule, plans = scheduler.submit(Schedule.empty(shapes, pages), *entries), list[Plan]()
    while True:
        schedule, plan = scheduler.plan(schedule)
        if plan is None:
            return plans
        plans.append(plan)


def _by_prompt(plans: Sequence[Plan], steps: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    parts = defaultdict(list)
    for plan, values in zip(plans, steps, strict=True):
        for spans, group in zip(plan.groups, values, strict=False):
            used = 0
            for entry, _, start, tokens, _ in spans:
                own, used = group[used : used + len(tokens)], used + len(tokens)
                parts[entry.number].append(own[max((entry.read_from or 0) - start, 0) :])
    return {number: np.concatenate(own) for number, own in parts.items()}
