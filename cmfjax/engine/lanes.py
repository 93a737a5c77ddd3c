"""The weights of each lane, as the programs take them."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax

from cmfjax.engine import programs
from cmfjax.engine.adapters import Adapter, split
from cmfjax.engine.programs import Flow
from cmfjax.engine.scheduler import Lane, Plan
from cmfjax.engine.shapes import Shapes
from cmfjax.engine.state import Pool
from cmfjax.engine.step import lay_out
from cmfjax.model.linear.streamed import for_one_token
from cmfjax.model.loading import Model
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.weights import Weights


class Pass(NamedTuple):
    """One step's way through the model."""

    config: ModelConfig
    weights: Weights
    adapters: list[list[Adapter]]
    """By slot, and then by layer."""
    flow: Flow

    def layer(self, index: int, hidden: jax.Array, pool: Pool) -> tuple[jax.Array, Pool]:
        kind, layer = self.config.kinds[index], self.weights.layers[index]
        adapters = tuple(by_layer[index] for by_layer in self.adapters)
        run, config = programs.layer_program(), self.config
        output = run(config, kind, layer, adapters, pool, hidden, self.flow, index)
        return config.layout.paced(output)


class LaneWeights:
    """`models` are a backbone, under the name None, and skills that were loaded over it."""

    def __init__(self, models: Mapping[str | None, Model], shapes: Shapes) -> None:
        self.config = next(iter(models.values())).config
        self.shapes = shapes.for_memories() if self.config.is_recurrent else shapes
        self.lanes: dict[str | None, Lane] = {}
        self._weights: dict[Hashable, Weights] = {}
        self._adapters: dict[str | None, list[Adapter]] = {}
        for name, model in models.items():
            layers, adapters = zip(*map(split, model.weights.layers), strict=True)
            lane = self.lanes[name] = Lane(name, None, True) if any(adapters) else Lane(name, name)
            self._weights.setdefault(lane.batch, replace(model.weights, layers=layers))
            if lane.adapted:
                self._adapters[name] = [*adapters]
        self._decoding = self._weights
        if shapes.rows == 1 and jax.default_backend() == "cpu":
            self._decoding = {batch: for_one_token(own) for batch, own in self._weights.items()}

    def begin(self, plan: Plan, held: jax.Array) -> tuple[Pass, jax.Array, jax.Array]:
        """The pass, its embeddings, and `State.tokens` with its tokens."""
        lanes = {span.entry.lane for span in plan.spans}
        weights = (self._decoding if plan.decodes else self._weights)[next(iter(lanes)).batch]
        slotted = self._fill_slots({lane.name for lane in lanes if lane.adapted})
        step = lay_out(plan, self.shapes, slotted)
        begun = programs.begin(self.config, weights.embedding, held, step)
        hidden, flow, held = self.config.layout.paced(begun)
        return Pass(self.config, weights, [self._adapters[n] for n in slotted], flow), hidden, held

    def _fill_slots(self, needed: set[str | None]) -> list[str | None]:
        """No slot, or all of them in a fixed order, so that the mix of skills compiles nothing."""
        first = sorted(self._adapters, key=lambda name: name not in needed)[: self.shapes.slots]
        return [name for name in self._adapters if needed and name in first]
