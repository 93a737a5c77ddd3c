"""Running a list of requests to their ends, on an engine that lasts as long as they do."""

from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from cmfjax._io.progress import Progress, silent
from cmfjax.engine.core import Engine
from cmfjax.engine.requests import Failure, Request, Token
from cmfjax.engine.shapes import ONE_USER_ROWS, Shapes
from cmfjax.engine.state import default_budget
from cmfjax.model.loading import Model
from cmfjax.model.nn.forward import Tokens, check_prompts
from cmfjax.model.sampling import GREEDY, Sampling, check_request, row_keys

Models = Mapping[str | None, Model]


def generate(
    model: Model,
    prompts: Sequence[Tokens],
    max_tokens: int,
    *,
    sampling: Sampling = GREEDY,
    key: jax.Array | None = None,
    rows: int | None = None,
    progress: Progress = silent,
) -> list[list[int]]:
    """Continue each prompt's token ids. A reply that stops ends with its stop token.

    No reply depends on the other prompts, by any bit.

    Args:
        key: Needed unless `sampling` is greedy. Prompt `i` draws from `fold_in(key, i)`.
        rows: How many sequences a step decodes: by default 16 on a CPU and 64 on a GPU. It is the
            one setting that can change a result's last bits.
    """
    requests = _requests(model, prompts, max_tokens, sampling, key)
    return replies({None: model}, requests, rows, progress)


def stream(
    model: Model,
    prompt: Tokens,
    max_tokens: int,
    *,
    sampling: Sampling = GREEDY,
    key: jax.Array | None = None,
    rows: int = ONE_USER_ROWS,
) -> Iterator[int]:
    """The tokens that `generate` gives with as many `rows`, as they arrive."""
    requests = _requests(model, [prompt], max_tokens, sampling, key)
    return (token.id for token in run({None: model}, requests, rows))


def greedy_logits(
    model: Model, prompts: Sequence[Tokens], steps: int, rows: int | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Each prompt's index and logits `[steps + 1, V]`: its last position, then each greedy step.

    Stop tokens are fed like any other.
    """
    check_prompts(model.config, prompts, steps + 1)
    return logits({None: model}, [Request(p, steps + 1, with_logits=True) for p in prompts], rows)


def replies(
    models: Models, requests: Sequence[Request], rows: int | None, progress: Progress = silent
) -> list[list[int]]:
    found, done = [list[int]() for _ in requests], 0
    for token in run(models, requests, rows, tidy_order(requests)):
        found[token.number].append(token.id)
        if token.last:
            progress("Generating", done := done + 1, len(requests))
    return found


def logits(
    models: Models,
    requests: Sequence[Request],
    rows: int | None,
    order: Sequence[int] | None = None,
) -> Iterator[tuple[int, np.ndarray]]:
    """The index and the logits of each request that asks for them, as it ends."""
    found: dict[int, list[np.ndarray]] = {}
    for token in run(models, requests, rows, order or tidy_order(requests)):
        if token.logits is not None:
            found.setdefault(token.number, []).append(token.logits)
            if token.last:
                yield token.number, np.stack(found.pop(token.number))


def tidy_order(requests: Sequence[Request]) -> list[int]:
    """Like lengths together, since a step's attention costs as much as its longest row's."""

    def kind(index: int) -> tuple[str, int, list[int]]:
        request = requests[index]
        return request.lane or "", len(request.ids), [*request.ids]

    return sorted(range(len(requests)), key=kind)


def run(
    models: Models,
    requests: Sequence[Request],
    rows: int | None,
    order: Sequence[int] | None = None,
) -> Iterator[Token]:
    """Every token as it arrives, numbered by its request's index. They start in `order`."""
    if not requests:
        return
    config = next(iter(models.values())).config
    shapes = Shapes.of(config.max_positions, rows, config.layout.count)
    longest = max(len(request.ids) + request.max_tokens for request in requests)
    engine = Engine(models, shapes, default_budget(config, shapes, longest))
    indices = {engine.submit(requests[index]): index for index in order or range(len(requests))}
    while engine.busy:
        for event in engine.turn():
            if isinstance(event, Failure):
                raise event.error
            yield event._replace(number=indices[event.number])


def keys_for(key: jax.Array | np.ndarray | None, count: int) -> list[Sequence[int]]:
    """`Request.key` for each of `count` prompts."""
    return [(0, 0)] * count if key is None else row_keys(key, np.arange(count)).tolist()


def _requests(
    model: Model,
    prompts: Sequence[Tokens],
    max_tokens: int,
    sampling: Sampling,
    key: jax.Array | None,
) -> list[Request]:
    check_request(max_tokens, sampling, key)
    check_prompts(model.config, prompts, max_tokens)
    return [
        Request(ids, max_tokens, None, model.frame.stop_ids, sampling, own)
        for ids, own in zip(prompts, keys_for(key, len(prompts)), strict=True)
    ]
