"""Tuning the encoder for one skill: low-rank factors over its frozen weights, under the guard."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cmfjax._io.files import Json
from cmfjax._io.progress import Progress
from cmfjax._numeric.integers import ceil_div
from cmfjax.cmf.encoder import matrix_shapes
from cmfjax.model.encoder.network import Encoder, Factors, adapted, embed_windows, unit
from cmfjax.model.encoder.reading import Reader, padded
from cmfjax.skills.tuning.training import WATCHED
from cmfjax.training import Guard, held_out_loss

RANK, RATE, STEP_TOKENS = 16, 5e-4, 512
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 3, 200, 1500
# A step holds a few texts however long they are, so it learns from the start of a long one.
_WIDEST = 126
_SCALE = 10.0
_CHECK_EVERY, _MOST_RISE = 16, 0.3
Params = tuple[Factors, jax.Array]
"""The factors, and a direction for each label."""


class _Batch(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray


def steps_for(tokens: float) -> int:
    return min(max(round(_EPOCHS * tokens / STEP_TOKENS), _LEAST_STEPS), _MOST_STEPS)


def tune_encoder(
    reader: Reader,
    settings: Json,
    texts: Sequence[str],
    targets: np.ndarray,
    states: np.ndarray,
    rate: float,
    seed: int,
    progress: Progress,
) -> tuple[Factors, Json]:
    """Draws each text towards its labels' directions, which start at the means of `states`.

    The log has a `failure` if the guard halted the run.
    """
    rng, encoder = np.random.default_rng(seed), reader.encoder
    ids = [reader.encode(text)[: min(_WIDEST, encoder.room)] for text in texts]
    widths = [reader.width_for(len(own)) for own in ids]
    steps = steps_for(sum(widths) + 2 * len(widths))
    batches = _batches(ids, widths, targets / targets.sum(1, keepdims=True), rng)
    watched = {"loss": held_out_loss(_loss, (encoder, [*islice(batches, 2)]), rise=_MOST_RISE)}
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps)
    guard = Guard(optax.adam(schedule), measurements=watched, check_every=_CHECK_EVERY, **WATCHED)
    state = guard.init((_initial(settings, rng), unit(jnp.asarray(targets.T @ states))))
    for step, batch in enumerate(islice(batches, steps), 1):
        loss, grads = _gradient(state.params, (encoder, [batch]))
        state = _update(guard, state, grads, loss, step == steps)[0]
        progress("Tuning the encoder", step, steps)
        if state.halted:
            break
    log = {
        "steps": int(state.step),
        "rank": RANK,
        "refusals": int(state.refusals),
        "failure": guard.explain(state) if state.halted else None,
    }
    return state.accepted.params[0], log


def _initial(settings: Json, rng: np.random.Generator) -> Factors:
    def pair(rows: int, columns: int) -> dict[str, jax.Array]:
        a = rng.normal(0, columns**-0.5, (columns, RANK)).astype(np.float32)
        return {"a": jax.device_put(a), "b": jax.device_put(np.zeros((RANK, rows), np.float32))}

    shapes = matrix_shapes(settings)
    return tuple({n: pair(*shapes[n]) for n in shapes} for _ in range(settings["layers"]))


def _batches(
    ids: Sequence[list[int]], widths: Sequence[int], targets: np.ndarray, rng: np.random.Generator
) -> Iterator[_Batch]:
    """Texts of like length share a step. One that is not full has rows with no target."""
    while True:
        by_width, epoch = defaultdict(list), []
        for row in rng.permutation(len(ids)):
            by_width[widths[row]].append(row)
        for width, rows in by_width.items():
            size = STEP_TOKENS // (width + 2)
            for some in np.array_split(rows, ceil_div(len(rows), size)):
                wanted = np.pad(targets[some], ((0, size - len(some)), (0, 0)))
                epoch.append(_Batch(*padded([ids[row] for row in some], size, width), wanted))
        yield from (epoch[index] for index in rng.permutation(len(epoch)))


def _loss(params: Params, given: tuple[Encoder, list[_Batch]]) -> Any:
    (factors, directions), (encoder, batches) = params, given

    def of(batch: _Batch) -> jax.Array:
        phi = embed_windows(adapted(encoder, factors), batch.tokens, batch.lengths)[:, 0]
        logits = _SCALE * jnp.dot(phi, unit(directions).T, precision="highest")
        return optax.softmax_cross_entropy(logits, batch.targets).mean()

    return sum(map(of, batches)) / len(batches)


_gradient = jax.jit(jax.value_and_grad(_loss))
_update = jax.jit(Guard.update)
