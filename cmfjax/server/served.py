"""One version of a file, ready to answer."""

from dataclasses import dataclass
from functools import cached_property

from cmfjax._io.files import Json
from cmfjax.cmf.encoder import ENCODER, router_layer
from cmfjax.cmf.kinds import LABELS, kind_of
from cmfjax.cmf.kinds.labels import reads_encoder
from cmfjax.engine import Engine, Shapes
from cmfjax.engine.state import bytes_a_token, default_budget
from cmfjax.gates.table import other_path_warnings
from cmfjax.routing import Lanes


@dataclass(frozen=True, eq=False)
class Served:
    lanes: Lanes
    shapes: Shapes
    budget: int
    warnings: list[str]
    """How this forward path differs from the one that its skills were gated on."""

    @classmethod
    def of(
        cls, lanes: Lanes, context: int, rows: int | None = None, budget: int | None = None
    ) -> "Served":
        config = lanes.config
        shapes = Shapes.of(min(context, config.max_positions), rows, config.layout.count)
        budget = default_budget(config, shapes, shapes.context) if budget is None else budget
        return cls(lanes, shapes, budget, other_path_warnings(lanes, rows))

    @cached_property
    def engine(self) -> Engine:
        """It loads the backbone, so only the thread that turns it may ask for it."""
        return Engine(self.lanes.in_service(), self.shapes, self.budget)

    @property
    def longest(self) -> int:
        """The most tokens of one request, with its reply."""
        pages = self.budget // (bytes_a_token(self.lanes.config) * self.shapes.page)
        return min(self.shapes.context, pages * self.shapes.page)

    @property
    def has_generated(self) -> bool:
        return "engine" in vars(self)

    @cached_property
    def decides_by_encoder(self) -> bool:
        """Whether its router and its label heads do without the backbone."""
        heads = (record for record in self._in_service if kind_of(record) is LABELS)
        return router_layer(self.lanes.file.header) == ENCODER and all(map(reads_encoder, heads))

    @property
    def only_labels(self) -> bool:
        """Whether only a request that no skill takes needs the backbone."""
        return self.decides_by_encoder and {*map(kind_of, self._in_service)} == {LABELS}

    @property
    def _in_service(self) -> list[Json]:
        return [*map(self.lanes.file.skill, self.lanes.policy.candidates)]
