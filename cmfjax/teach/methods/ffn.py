"""Whole FFNs of the last layers: the skill that cortiq runs."""

import math
from collections.abc import Sequence

from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.errors import InputError
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.fitting.fit import last_fifth
from cmfjax.teach.methods.stepwise import Pace, StepSettings, Stepwise

# Copying from a prompt needs the middle layers too. The router reads below them.
_SHARE_TO_WRITE = 0.6
TO_CHOOSE = Pace(9e-4, 16, retention_batch_size=8, anchors=16, check_every=4)
_TO_WRITE = Pace(3e-4, 16, retention_batch_size=4, anchors=16, check_every=8)


class Ffn(Stepwise):
    name, Settings = "ffn", StepSettings

    def _usual_pace(self, train: Sequence[Row]) -> Pace:
        return _TO_WRITE if self.writes else TO_CHOOSE

    def _layers(self, header: Json, phi_layer: int | None) -> range:
        depth = header["arch"]["num_layers"]
        # cortiq's rule: φ comes from below every FFN skill.
        routed_at = header["router"]["phi"]["layer"] if scored_classes(header) else phi_layer or 0
        available = depth - 1 - routed_at  # a router on the encoder names layer 0
        suited = math.ceil(_SHARE_TO_WRITE * depth) if self.writes else len(last_fifth(depth))
        count = self.settings.layers or min(suited, available)
        if not 1 <= count <= available:
            raise InputError(
                f"a skill can train at most {max(available, 0)} of this model's {depth} layers, "
                f"since the router reads layer {routed_at}; lower `layers` or `phi_layer`, "
                "or pass --method lora"
            )
        return range(depth - count, depth)
