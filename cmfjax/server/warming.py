"""Lanes made ready for traffic: every shape is compiled, and tried for a cheaper way to run it."""

from functools import cached_property

import jax

from cmfjax.model import Model
from cmfjax.model.decode import paths, trials
from cmfjax.model.decode.generation import prefill
from cmfjax.model.decode.paths import ForwardPath
from cmfjax.model.decode.prefixes import Prefiller, padded_length
from cmfjax.model.decode.slots import Shape, Slots
from cmfjax.routing import Lanes
from cmfjax.routing.phi import mean_states, pools_alike

# It keeps only the frame's opening.
_ROUTER_BYTES = 1 << 26


class ServedLanes(Lanes):
    """Gives the bits that `Lanes` gives, at less cost when requests come a few at a time."""

    prefix_bytes = 0
    """For each lane, of the keys and values of earlier prompts."""

    def prefiller(self, model: Model, path: ForwardPath) -> Prefiller | None:
        if path == "batched" and self._in_pieces and model not in self.prefillers:
            self.prefillers[model] = Prefiller(model, self.prefix_bytes)
        return self.prefillers.get(model)

    def warm(self, path: ForwardPath, context: int) -> None:
        """Compile for every request of up to `context` tokens, with its reply."""
        context = min(context, self.config.max_positions)
        self._warm_routing(context)
        lengths = {paths.prefill_shape(n, path).padded(n): n for n in range(context - 1, 0, -1)}
        for model in dict.fromkeys(map(self.lane, (None, *self.policy.candidates))):
            shapes = {Shape.of(model, 1, new, path) for new in range(1, context)}
            shapes |= {Shape.of(model, length, 1, path) for length in range(1, context)}
            shapes |= {Shape.of(model, context - new, new, path) for new in range(1, context)}
            for shape in shapes:
                fitting = [length for length in lengths.values() if length < shape.capacity - 1]
                Slots(model, shape, self.prefiller(model, path)).warm(fitting)

    def _warm_routing(self, context: int) -> None:
        backbone, spec = self.lane(), (self.file.header.get("router") or {}).get("phi", {})
        longest = min(context + len(spec.get("prefix_ids", ())), self.config.max_positions)
        for padded in (
            {*map(padded_length, range(1, longest + 1))} if self.policy.candidates else ()
        ):
            ids = [0] * min(padded, longest)
            [batch] = paths.batches(self.config, {0: ids})
            for layer in trials.unlike_layers(backbone):
                prefill(backbone, batch, layer)
            mean_states(backbone, [ids], [0], 0)
            if self._routing and self._routing.keeps_bits(padded):
                pools_alike(self.config, batch.rows.lengths[-1])
        for route in ("auto", *self.policy.candidates):
            self.decide(["Hello"], route)

    @cached_property
    def prefillers(self) -> dict[Model, Prefiller]:
        return {}

    @property
    def _in_pieces(self) -> bool:
        return jax.default_backend() == "cpu" and self.config.layout.count == 1

    @cached_property
    def _routing(self) -> Prefiller | None:
        return Prefiller(self.lane(), _ROUTER_BYTES) if self._in_pieces else None
