"""Tracing the forward on one sequence."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from cmfjax import trace
from cmfjax._io.files import Json, StrPath
from cmfjax.model.loading import Model
from cmfjax.model.nn.forward import check_prompts, forward
from cmfjax.trace.folder import check_destination


def trace_model(
    model: Model,
    token_ids: Sequence[int],
    folder: StrPath,
    *,
    stages: Collection[str] = trace.STAGES,
    layers: Collection[int] | None = None,
    details: Json | None = None,
    overwrite: bool = False,
) -> Json:
    """Write the stages of one unpadded sequence as an APRT folder, and return its sidecar.

    Observing a value can change how XLA fuses the code around it. So the forward also runs
    unobserved, and the sidecar's `capture_changed_logits` says whether any bit differed.
    """
    check_destination(folder, overwrite)
    check_prompts(model.config, [token_ids])
    tokens = jnp.asarray([list(token_ids)], jnp.int32)
    model = model.on_one_device()
    plain = np.asarray(forward(model.config, model.weights, tokens))
    with trace.capture(stages, layers) as captured:
        observed = np.asarray(forward(model.config, model.weights, tokens))
    changed = plain.view(np.uint32) != observed.view(np.uint32)
    facts = {
        "token_ids": list(token_ids),
        "precision": model.config.precision,
        "capture_changed_logits": bool(changed.any()),
        "capture_max_abs_diff": float(np.abs(plain[changed] - observed[changed]).max(initial=0)),
    }
    return trace.save(captured, folder, facts | (details or {}), overwrite=overwrite)


def first_divergence(reference: Model, candidate: Model, token_ids: Sequence[int]) -> Json | None:
    """The first stage at which two models differ on `token_ids`, by any bit."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch) / side for side in "ab"]
        for model, folder in zip((reference, candidate), folders, strict=True):
            trace_model(model, token_ids, folder)
        return trace.diff(*folders)["first_divergence"]
