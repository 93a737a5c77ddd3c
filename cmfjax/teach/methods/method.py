"""What the pipeline asks of a teaching method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from cmfjax._io.files import Json
from cmfjax.data import Row
from cmfjax.model.chat.frame import Frame
from cmfjax.teach.preflight.costs import Demand
from cmfjax.teach.work.workspace import Stage
from cmfjax.teach.workshop import Workshop


class Method(ABC):
    """Made as `Method(settings, training_rows)`, which refuses what the method cannot learn."""

    name: ClassVar[str]
    Settings: ClassVar[type]
    routes_near_misses: ClassVar[bool] = True
    """Whether the router must turn near misses away, as the skill does not."""
    reads_encoder: ClassVar[bool] = False
    """Whether the skill does, and not only its router."""
    generates: ClassVar[bool] = True
    is_adopted: ClassVar[bool] = False
    """Whether the skill was trained elsewhere."""
    settings: Any

    @abstractmethod
    def stages(self, shop: Workshop) -> dict[str, Stage]:
        """In order. The last appends the skill to the candidate, or reports a `log.failure`."""

    @abstractmethod
    def demand(self, shop: Workshop) -> Demand:
        """What those stages will need, for the preflight."""

    def sees(self, frame: Frame, row: Row) -> dict[str, str]:
        """An example, decoded from the very ids that are trained on."""
        ids = {
            "given": frame.encode_prompt(row.request),
            "learns": frame.encode_reply(row.response or ""),
        }
        return {k: frame.tokenizer.decode(v, skip_special_tokens=False) for k, v in ids.items()}

    def remarks(self, shop: Workshop) -> list[str]:
        """How it understood the examples, where the user could mean something else."""
        return []

    def cross_validate(
        self, shop: Workshop, rows: Sequence[Row], folds: np.ndarray
    ) -> np.ndarray | None:
        """Whether each row is right after learning the other folds. None if that takes training."""
        return None

    def describe(self) -> Json:
        """Its settings as they are used, and anything else on which the result depends."""
        return dict(vars(self.settings))
