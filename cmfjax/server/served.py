"""One version of a file, ready to answer."""

from dataclasses import dataclass

from cmfjax import engine
from cmfjax.engine.state import default_budget
from cmfjax.gates.table import other_path_warning
from cmfjax.routing import Lanes


@dataclass(frozen=True, eq=False)
class Served:
    lanes: Lanes
    engine: engine.Engine
    warning: str | None
    """How this forward path differs from the one that its skills were gated on."""

    @classmethod
    def of(
        cls, lanes: Lanes, context: int, rows: int | None = None, budget: int | None = None
    ) -> "Served":
        config = lanes.config
        shapes = engine.Shapes.of(min(context, config.max_positions), rows, config.layout.count)
        budget = default_budget(config, shapes, shapes.context) if budget is None else budget
        running = engine.Engine(lanes.in_service(), shapes, budget)
        return cls(lanes, running, other_path_warning(lanes, rows))
