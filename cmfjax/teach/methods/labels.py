"""A label head, fitted in closed form, for a closed set of answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from cmfjax._io.files import Json
from cmfjax.data import Row, responses
from cmfjax.data.rows import distinct
from cmfjax.errors import InputError
from cmfjax.model.chat.frame import Frame
from cmfjax.routing.fitting.fit import last_fifth, trial_layers
from cmfjax.routing.fitting.widening import SKILL_VARIANTS, readable_variants
from cmfjax.routing.phi import phi_spec
from cmfjax.skills.labels.fitting import fit_head
from cmfjax.skills.labels.record import append_label_skill, state_layers
from cmfjax.teach.methods.method import Method
from cmfjax.teach.preflight.costs import Demand
from cmfjax.teach.settings import Number
from cmfjax.teach.work.workspace import Stage
from cmfjax.teach.workshop import Workshop


@dataclass(frozen=True, kw_only=True)
class LabelSettings:
    min_precision: Annotated[Number, Field(gt=0, lt=1)] | None = None
    decline_share: Annotated[Number, Field(ge=0, lt=0.1)] | None = None


class Labels(Method):
    name, Settings = "labels", LabelSettings
    # The head turns them away itself, at less cost in recall than the router.
    routes_near_misses = False

    def __init__(self, settings: LabelSettings, train: Sequence[Row]) -> None:
        if not responses.repeats_often(train):
            raise InputError(
                "most responses occur only once, so they are no labels; pass --method lora"
            )
        self.settings = settings

    def stages(self, shop: Workshop) -> dict[str, Stage]:
        return {"head": partial(self._fit_head, shop)}

    def demand(self, shop: Workshop) -> Demand:
        return Demand(generates=False)

    def sees(self, frame: Frame, row: Row) -> dict[str, str]:
        return {"message": row.prompt, "label": (row.response or "").strip()}

    def _fit_head(self, shop: Workshop, done: Json) -> Json:
        inputs, backbone = shop.inputs, shop.learner.lane()
        rows, depth = [*inputs.train, *inputs.calibration], backbone.config.layers
        prefix = phi_spec(shop.reference.frames.classic, 0)["prefix_ids"]
        # The router's own variants and layers too, so that each text is run once.
        count = SKILL_VARIANTS * shop.router.router_variants
        variants = readable_variants(backbone, prefix, inputs.for_router, count)
        cache = replace(shop.states, also=trial_layers(last_fifth(depth).start))
        texts = [row.prompt for row in rows] + [variant.text for variant in variants]
        near = [row.prompt for row in inputs.near_miss]
        phi = cache.compute_phi(backbone, texts + near, state_layers(depth), prefix, shop.progress)
        states, near_states = np.split(np.concatenate([*phi.values()], 1), [len(texts)])
        fitted = fit_head(
            rows,
            states,
            len(distinct(inputs.gate)),
            self.settings.min_precision,
            shop.progress,
            variants,
            near_states,
            self.settings.decline_share,
        )
        start = shop.start_candidate(self.frame(shop))
        append_label_skill(shop.candidate, shop.run.id, fitted, prefix, *start)
        return fitted.measured
