"""Adopting a PEFT adapter that was trained elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.skills.lora.adapter import Adapter, append_adapter
from cmfjax.teach.methods.method import Method
from cmfjax.teach.preflight.costs import Demand
from cmfjax.teach.work.workspace import Stage
from cmfjax.teach.workshop import Workshop


@dataclass(frozen=True, kw_only=True)
class AdoptionSettings:
    adapter: Path | None = None


class Adoption(Method):
    name, Settings = "adapter", AdoptionSettings
    is_adopted = True

    def __init__(self, settings: AdoptionSettings, train: Sequence[Row]) -> None:
        assert settings.adapter is not None
        self.settings, self._adapter = settings, Adapter.read(settings.adapter)

    def stages(self, shop: Workshop) -> dict[str, Stage]:
        def adopt(done: Json) -> Json:
            start = shop.start_candidate()
            append_adapter(shop.candidate, shop.run.id, self._adapter, *start)
            return self._adapter.describe()

        return {"adopt": adopt}

    def demand(self, shop: Workshop) -> Demand:
        self._adapter.modules_for(shop.reference.file)
        return Demand(adapter_bytes=self._adapter.nbytes)

    def describe(self) -> Json:
        return super().describe() | {"adapter_sha256": self._adapter.sha256}
