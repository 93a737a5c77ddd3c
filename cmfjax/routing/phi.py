"""φ: the backbone's mean hidden state over a prompt's own tokens, at unit length."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._io.files import Json
from cmfjax._io.progress import Progress, silent
from cmfjax.engine.reading import read
from cmfjax.model import Model
from cmfjax.model.chat.frame import Frame
from cmfjax.model.nn.forward import Tokens, check_prompts


def phi_spec(frame: Frame, layer: int) -> Json:
    return {
        "layer": layer,
        "pool": "span_mean",
        "norm": "unit",
        "prefix_ids": frame.encode(frame.prefix),
        "suffix_ids": frame.encode(frame.suffix),
    }


ENCODER_SPEC: Json = {"layer": 0, "pool": "encoder", "norm": "unit", "prefix_ids": []}


def span_mean(states: jax.Array, start: jax.Array | int, ends: jax.Array) -> jax.Array:
    """The mean of `states` `[B, T, H]` from `start` up to each row's end; zero if that is empty."""
    index = jnp.arange(states.shape[1], dtype=ends.dtype)[None]
    inside = (index >= start) & (index < ends[:, None])
    total = jnp.where(inside[..., None], states, 0).sum(1)
    return total / jnp.maximum(inside.sum(1, keepdims=True), 1).astype(total.dtype)


def mean_states(
    backbone: Model,
    sequences: Sequence[Tokens],
    layers: Sequence[int],
    start: int,
    progress: Progress = silent,
) -> dict[int, np.ndarray]:
    """The mean hidden state from position `start` on, after each of `layers`; zero if empty.

    One forward serves every layer, and stops at the deepest.
    """
    check_prompts(backbone.config, [ids or [0] for ids in sequences])
    pending = [index for index, ids in enumerate(sequences) if len(ids) > start]
    width = backbone.config.hidden
    means = {layer: np.zeros((len(sequences), width), np.float32) for layer in layers}
    found = read(backbone, [sequences[index] for index in pending], layers, [start] * len(pending))
    for done, (place, by_layer) in enumerate(found, len(sequences) - len(pending) + 1):
        for layer, states in by_layer.items():
            with np.errstate(invalid="ignore", over="ignore"):
                means[layer][pending[place]] = states[:, :width].mean(0, dtype=np.float64)
        progress("Reading prompts for the router", done, len(sequences))
    return means


def compute_phi(
    backbone: Model,
    texts: Sequence[str],
    layers: Sequence[int],
    prefix_ids: Sequence[int],
    progress: Progress = silent,
) -> dict[int, np.ndarray]:
    """φ `[len(texts), H]` after each of `layers`.

    The frame's suffix comes after the pooled tokens and cannot affect them, so it is not run.
    """
    framed = [[*prefix_ids, *backbone.frame.encode_plain(text)] for text in texts]
    means = mean_states(backbone, framed, layers, len(prefix_ids), progress)
    return {layer: unit_rows(mean) for layer, mean in means.items()}


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors / np.where(lengths == 0, 1, lengths)
