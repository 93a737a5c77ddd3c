"""LoRA on attention and the FFNs, for answers that must be written."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.errors import InputError
from cmfjax.teach.methods.stepwise import Pace, StepSettings, Stepwise
from cmfjax.teach.settings import Positive

_RANK, _SHORT_EXAMPLE = 16, 100


@dataclass(frozen=True, kw_only=True)
class LoraSettings(StepSettings):
    rank: Positive | None = None


class Lora(Stepwise):
    name, Settings = "lora", LoraSettings

    def __init__(self, settings: LoraSettings, train: Sequence[Row]) -> None:
        super().__init__(settings, train)
        self.rank = settings.rank or _RANK

    def _usual_pace(self, train: Sequence[Row]) -> Pace:
        # Small steps learn most from each example, but a step has a cost however few its tokens.
        letters = fmean(len(row.prompt) + len(row.response or "") for row in train)
        batch = 8 if letters < _SHORT_EXAMPLE else 4
        return Pace(2e-3, batch, retention_batch_size=2, anchors=4, check_every=16)

    def _layers(self, header: Json, phi_layer: int | None) -> range:
        depth = header["arch"]["num_layers"]
        if (count := self.settings.layers or depth) > depth:
            raise InputError(f"this model has only {depth} layers; lower `layers`")
        return range(depth - count, depth)
