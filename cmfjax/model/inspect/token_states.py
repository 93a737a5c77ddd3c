"""One stage of the forward, token by token, for many prompts."""

from collections.abc import Collection, Sequence

import numpy as np

from cmfjax import taps
from cmfjax.model.decode import paths
from cmfjax.model.decode.generation import prefill
from cmfjax.model.loading import Model


def token_states(
    model: Model, prompts: Sequence[paths.Tokens], stage: str, layers: Collection[int]
) -> dict[int, list[np.ndarray]]:
    """By layer, each prompt's `[tokens, width]` values of a stage that has one row a token."""
    paths.check_prompts(model.config, prompts)
    model = model.on_one_device()
    found: dict[int, dict[int, np.ndarray]] = {layer: {} for layer in layers}
    for batch in paths.batches(model.config, dict(enumerate(prompts))):
        with taps.capture([stage], layers) as captured:
            prefill(model, batch, range(max(layers) + 1))
        members = np.asarray(batch.rows.members)
        for layer in layers:
            flat = captured.values[layer, stage][0]
            found[layer] |= {
                i: flat[members[row, : len(prompts[i])]] for row, i in enumerate(batch.indices)
            }
    return {layer: [values[i] for i in range(len(prompts))] for layer, values in found.items()}
