"""A label head, fitted in closed form, for a closed set of answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field, StrictBool

from cmfjax._io.files import Json
from cmfjax.cmf.encoder import ENCODER
from cmfjax.data import Row
from cmfjax.data.labelling import Labelling
from cmfjax.data.rows import decided_by_context, distinct
from cmfjax.errors import InputError
from cmfjax.model.chat.frame import Frame
from cmfjax.model.encoder.network import adapted, meaning
from cmfjax.routing.fitting.fit import last_fifth, trial_layers
from cmfjax.routing.fitting.widening import SKILL_VARIANTS, readable_variants
from cmfjax.routing.labels.skill import states_of
from cmfjax.routing.phi import phi_spec
from cmfjax.skills.labels import letters, tuning
from cmfjax.skills.labels.fitting import Declining, FittedHead, Lesson, cross_validate, fit_head
from cmfjax.skills.labels.record import append_label_skill, factor_tensors, state_layers
from cmfjax.teach.methods.method import Method
from cmfjax.teach.preflight.costs import Demand
from cmfjax.teach.settings import Number
from cmfjax.teach.work.workspace import Stage
from cmfjax.teach.workshop import Workshop

_SPELLINGS_SHOWN, _LEAST_UNSEEN = 8, 10


@dataclass(frozen=True, kw_only=True)
class LabelSettings:
    min_precision: Annotated[Number, Field(gt=0, lt=1)] | None = None
    decline_share: Annotated[Number, Field(ge=0, lt=0.1)] | None = None
    tune_encoder: StrictBool = False
    tuning_rate: Annotated[Number, Field(gt=0)] = tuning.RATE
    """The peak rate under `tune_encoder`."""


class Labels(Method):
    name, Settings = "labels", LabelSettings
    # The head turns them away itself, at less cost in recall than the router.
    routes_near_misses = False
    reads_encoder, generates = True, False

    def __init__(self, settings: LabelSettings, train: Sequence[Row]) -> None:
        count = len(Labelling.of(train).names)
        if count > len(train) / 2:
            raise InputError(
                "most responses occur only once, so they are no labels; pass --method lora"
            )
        if count < 2:
            raise InputError("a label skill needs at least two different responses")
        if conflict := next(iter(decided_by_context(train)), None):
            raise InputError(
                f"{conflict.place}: its label depends on its system prompt or earlier turns, and a "
                "label head reads only the last message; pass --method lora"
            )
        self.settings = settings

    def stages(self, shop: Workshop) -> dict[str, Stage]:
        return {"head": partial(self._fit_head, shop)}

    def demand(self, shop: Workshop) -> Demand:
        if self.settings.tune_encoder and shop.encoder is None:
            raise InputError("--tune-encoder needs an encoder; leave out --encoder none")
        if self.settings.tune_encoder and len(distinct(shop.inputs.calibration)) < _LEAST_UNSEEN:
            raise InputError(
                f"--tune-encoder needs {_LEAST_UNSEEN} calibration examples, which it does not "
                "learn; add examples, or pass --calibration-examples"
            )
        return Demand(generates=False, tunes=self.settings.tune_encoder)

    def remarks(self, shop: Workshop) -> list[str]:
        labelling, found = Labelling.of(shop.inputs.taught), []
        if labelling.separator:
            found.append(
                f"A row may have several of the {len(labelling.names)} labels, in no order, as in "
                f"{labelling.write(labelling.names[:2])!r}."
            )
        if others := labelling.other_spellings([*shop.inputs.taught, *shop.inputs.gate]):
            shown = [f"{name!r} for {', '.join(map(repr, others[name]))}" for name in others]
            more = f"; and {len(shown) - _SPELLINGS_SHOWN} more" * (len(shown) > _SPELLINGS_SHOWN)
            found.append(
                "Spellings that differ only in case or spacing are one label: "
                f"{'; '.join(shown[:_SPELLINGS_SHOWN])}{more}."
            )
        return found

    def sees(self, frame: Frame, row: Row) -> dict[str, str]:
        return {"message": row.prompt, "label": (row.response or "").strip()}

    def cross_validate(self, shop: Workshop, rows: Sequence[Row], folds: np.ndarray) -> np.ndarray:
        lesson = Lesson(rows, Labelling.of(shop.inputs.taught))
        return cross_validate(lesson, _states(shop, lesson.texts), folds, shop.encoder is None)

    def _fit_head(self, shop: Workshop, done: Json) -> Json:
        inputs, (layers, prefix) = shop.inputs, _source(shop)
        readable = partial(shop.features.can_read, layers=layers, prefix_ids=prefix)
        # The router's own variants, so that each text is run once.
        count = SKILL_VARIANTS[ENCODER in layers] * shop.router.router_variants
        variants = readable_variants(readable, shop.router_rows, count, ENCODER in layers)
        lesson = Lesson(inputs.taught, Labelling.of(inputs.taught), variants, inputs.near_miss)
        states = _states(shop, lesson.texts)
        own = self.settings
        limits = Declining(len(distinct(inputs.gate)), own.min_precision, own.decline_share)
        head = fit_head(lesson, states, limits, standardise=shop.encoder is None)
        if own.tune_encoder:
            head = self._tuned(shop, lesson, states, limits, head)
        if head.measured.get("log", {}).get("failure"):
            return head.measured
        by_passage = shop.routes_by_encoder and letters.takes_single_requests(inputs.taught)
        if by_passage := by_passage and ENCODER in layers:
            head.tensors["asking"] = letters.fit_asking(inputs.general, partial(_states, shop))
        reading = {"state_layers": layers, "prefix_ids": prefix, "by_passage": by_passage}
        head = replace(head, settings={"tuning_rank": 0} | reading | head.settings)
        start = shop.start_candidate()
        append_label_skill(shop.candidate, shop.run.id, head, *start)
        return head.measured

    def _tuned(
        self,
        shop: Workshop,
        lesson: Lesson,
        states: np.ndarray,
        limits: Declining,
        frozen: FittedHead,
    ) -> FittedHead:
        """The head reads the tuned encoder beside the frozen one, which knows other topics."""
        assert shop.encoder is not None
        unseen, reader = {row.digest for row in shop.inputs.calibration}, shop.features.reader()
        seen = [(row.prompt, row) for row in lesson.rows] + [
            (v.text, v.row) for v in lesson.variants
        ]
        texts, rows = zip(*(pair for pair in seen if pair[1].digest not in unseen), strict=True)
        factors, log = tuning.tune_encoder(
            reader,
            shop.encoder.settings,
            texts,
            lesson.labelling.targets(rows),
            _states(shop, texts),
            self.settings.tuning_rate,
            shop.run.seed,
            shop.progress,
        )
        if log["failure"]:
            return replace(frozen, measured=frozen.measured | {"log": log})
        tuned = replace(reader, encoder=adapted(reader.encoder, factors))
        both = np.concatenate([states, meaning(tuned.read(lesson.texts, shop.progress))], 1)
        head = fit_head(lesson, both, limits, unseen=unseen)
        # Tuning learns wrong labels too, so only the frozen head can find them.
        kept = {key: frozen.measured[key] for key in ("suspects", "mislabelled")}
        return FittedHead(
            head.tensors | factor_tensors(factors),
            head.settings | {"tuning_rank": log["rank"]},
            head.measured | kept | {"log": log},
        )


def _source(shop: Workshop) -> tuple[list[int], list[int]]:
    """The layers that the head reads, and the ids before each prompt."""
    if shop.encoder:
        return [ENCODER], []
    lanes = shop.reference
    return state_layers(lanes.config.layers), phi_spec(lanes.frames.classic, 0)["prefix_ids"]


def _states(shop: Workshop, texts: Sequence[str]) -> np.ndarray:
    for_router = trial_layers(last_fifth(shop.reference.config.layers).start)
    phi = replace(shop.features, also=for_router).read(texts, *_source(shop), shop.progress)
    return states_of(phi)
