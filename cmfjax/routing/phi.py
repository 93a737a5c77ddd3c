"""φ: the backbone's mean hidden state over a prompt's own tokens, at unit length."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.files import Json
from cmfjax.model import Model, paths
from cmfjax.model.frame import Frame
from cmfjax.model.generation import prefill
from cmfjax.progress import Progress, silent


def phi_spec(frame: Frame, layer: int) -> Json:
    return {
        "layer": layer,
        "pool": "span_mean",
        "norm": "unit",
        "prefix_ids": frame.encode(frame.prefix),
        "suffix_ids": frame.encode(frame.suffix),
    }


@jax.jit
def pool(hidden: jax.Array, start: jax.Array | int, ends: jax.Array) -> jax.Array:
    """Unit-length mean of `hidden` `[B, T, H]` from `start` to each row's end; zero if empty."""
    index = jnp.arange(hidden.shape[1])[None]
    inside = (index >= start) & (index < ends[:, None])
    total = jnp.where(inside[..., None], hidden, 0).sum(1)
    norm = jnp.linalg.norm(total, axis=1, keepdims=True)
    return total / jnp.where(norm == 0, 1, norm)


def compute_phi(
    backbone: Model,
    texts: Sequence[str],
    layers: Sequence[int],
    prefix_ids: Sequence[int],
    progress: Progress = silent,
) -> dict[int, np.ndarray]:
    """φ `[len(texts), H]` after each of `layers`, from one forward that stops at the deepest.

    The frame's suffix comes after the pooled tokens and cannot affect them, so it is not run.
    """
    config = backbone.config
    framed = [[*prefix_ids, *backbone.frame.encode_plain(text)] or [0] for text in texts]
    paths.check_prompts(config, framed)
    prompts: dict[int, paths.Tokens] = {i: ids for i, ids in enumerate(framed) if texts[i]}
    phis = {layer: np.zeros((len(texts), config.hidden), np.float32) for layer in layers}
    done = len(texts) - len(prompts)
    for batch in paths.batches(prompts, "batched"):
        hidden, first = None, 0
        for layer in sorted(phis):
            hidden, first = (
                prefill(backbone, batch, range(first, layer + 1), hidden).hidden,
                layer + 1,
            )
            pooled = np.asarray(pool(batch.rows.spread(hidden), len(prefix_ids), batch.lengths))
            phis[layer][batch.indices] = pooled[: len(batch.indices)]
        done += len(batch.indices)
        progress("Reading prompts for the router", done, len(texts))
    return phis
