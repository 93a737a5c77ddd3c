"""The router of files without a `router`: v1 skills compete, and there is no backbone class."""

from collections.abc import Sequence

import numpy as np

from cmfjax._io.files import Json
from cmfjax.errors import FormatError
from cmfjax.model import Model
from cmfjax.routing.decision import novelty_of
from cmfjax.routing.descriptors import Descriptor, legacy_classes
from cmfjax.routing.phi import mean_states, unit_rows
from cmfjax.routing.policy import Decision


def decide_legacy(
    header: Json, backbone: Model, prompts: Sequence[str], limit: float
) -> list[Decision]:
    """The nearest skill, unless the prompt is novel. φ is taken over the bare, unframed text."""
    skills = legacy_classes(header)
    try:
        descriptors = [Descriptor.from_json(s["selection"], backbone.config.hidden) for s in skills]
        layers = [skill["selection"]["phi_layer"] for skill in skills]
        if max(layers) >= backbone.config.layers:
            raise FormatError("its phi_layer is out of range")
    except FormatError as error:
        return [Decision(None, f"malformed descriptor: {error}")] * len(prompts)
    means = mean_states(backbone, [backbone.frame.encode(text) for text in prompts], layers, 0)
    raw, lengths = np.empty((2, len(prompts), len(skills)))
    for column, (skill, descriptor) in enumerate(zip(skills, descriptors, strict=True)):
        phi = means[layers[column]]
        if skill["selection"]["metric"] == "mse_unit":
            phi = unit_rows(phi)
        raw[:, column], lengths[:, column] = (
            np.maximum(descriptor.errors(phi), 0),
            np.square(phi).sum(1),
        )

    def decide_one(errors: np.ndarray, length: np.ndarray) -> Decision:
        nearest, calibration = int(errors.argmin()), header.get("routing")
        error, novelty = float(errors[nearest] / max(length[nearest], 1e-12)), np.nan
        if calibration:
            statistics = descriptors[nearest].err_mean, descriptors[nearest].err_std
            novelty = float(novelty_of(errors, *statistics, calibration["temperature"]))
        familiar = novelty <= calibration["novelty_theta"] if calibration else error <= limit
        if not (familiar and length[nearest] > 1e-12):
            return Decision(None, "legacy router: novel input", novelty, e_skill=error)
        return Decision(
            skills[nearest]["id"], "legacy router: nearest skill", novelty, e_skill=error
        )

    return [decide_one(*row) for row in zip(raw, lengths, strict=True)]
