"""What the stages of a run share: its data, its backbone, its caches and the file it builds."""

import shutil
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import cmfjax
from cmfjax import cmf
from cmfjax._io.files import Json, model_stem
from cmfjax._io.progress import Progress
from cmfjax.cmf.encoder import ENCODER, router_layer
from cmfjax.data import Row
from cmfjax.data.rows import distinct, shuffled
from cmfjax.gates.fingerprint import backbone_digest
from cmfjax.gates.gate import gate_lanes
from cmfjax.model import bf16_compute
from cmfjax.model.chat.frame import Frame
from cmfjax.model.encoder.reading import Reader
from cmfjax.model.encoder.stored import StoredEncoder
from cmfjax.model.linear.narrow import has_bf16_units
from cmfjax.model.settings import BF16
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import find_sidecar
from cmfjax.routing.fitting.states import CachedFeatures
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.lengths import fitting
from cmfjax.teach.preflight.costs import ROUTER_PROMPTS
from cmfjax.teach.reply_cache import ReplyCache
from cmfjax.teach.settings import RouterSettings, RunSettings

# Narrower products gain nothing from bfloat16.
_LEAST_BF16_WIDTH = 256


def learns_in_bf16(run: RunSettings) -> bool:
    return run.precision is None and has_bf16_units()


class Needs(NamedTuple):
    """What the method and the gates ask of the backbone."""

    is_adopted: bool
    reads_encoder: bool
    generates: bool
    identity_tokens: int


@dataclass(frozen=True)
class Workshop:
    """Each part is made when a stage first asks, so a resumed run loads only what it needs."""

    run: RunSettings
    router: RouterSettings
    given: Inputs
    """Before the model is at hand to say which rows fit it."""
    needs: Needs
    base: cmf.CmfFile | None
    encoder: StoredEncoder | None
    folder: Path
    cache: Path | None
    keeps_work: bool
    progress: Progress
    recipe: Json
    """The settings with which a next version is to be taught."""

    @property
    def candidate(self) -> Path:
        return self.folder / f"{model_stem(self.run.out)}.candidate"

    @property
    def finished(self) -> Path:
        """The model to publish. For a replacement, the candidate was only a trial."""
        return self.candidate.with_suffix(".swapped") if self.run.replace else self.candidate

    @property
    def sealed(self) -> Path:
        if self.base and self.base.header.get("genome"):
            return self.base.path
        return self.folder / "backbone.cmf"

    @cached_property
    def reference(self) -> Lanes:
        return gate_lanes(self.sealed, packed=self.run.packed)

    @cached_property
    def frame(self) -> Frame:
        """The one that the skill learns, with all that it remembers of its examples."""
        frames, needs = self.reference.frames, self.needs
        return frames.for_learning(
            self.given.train, self.run.frame, needs.is_adopted, needs.generates
        )

    @cached_property
    def set_frames(self) -> dict[str, Frame]:
        own = ("train", "calibration", "gate", "grown", "general")
        return {n: self.frame if n in own else self.reference.frame for n in self.given.sets}

    @cached_property
    def inputs(self) -> Inputs:
        frames, context = self.set_frames, self.reference.config.max_positions
        # The encoder reads a message of any length, so only what the backbone must run has a limit.
        if self.needs.reads_encoder and self.encoder and self.routes_by_encoder:
            frames = {"general_gate": frames["general_gate"]}
        return fitting(self.given, frames, context, self.needs.identity_tokens + 1)

    @cached_property
    def learner(self) -> Lanes:
        """The backbone as training and fitting run it. The gates judge the result on their own."""
        if not learns_in_bf16(self.run) or self.reference.config.hidden < _LEAST_BF16_WIDTH:
            return self.reference
        with bf16_compute():
            return gate_lanes(self.sealed, packed=self.run.packed)

    def release_learner(self) -> None:
        for name in ("learner", "features"):
            vars(self).pop(name, None)

    @cached_property
    def routes_by_encoder(self) -> bool:
        header = self.reference.file.header
        if scored_classes(header):
            return router_layer(header) == ENCODER
        return self.router.phi_layer is None and self.file_encoder is not None

    @property
    def router_rows(self) -> list[Row]:
        # Calibration prompts come first, so that the limit only ever cuts training ones.
        rows = distinct([*self.inputs.calibration, *shuffled(self.inputs.train)])
        return rows[: ROUTER_PROMPTS[self.routes_by_encoder]]

    @cached_property
    def file_encoder(self) -> StoredEncoder | None:
        """The one that the finished file will hold."""
        file = self.reference.file
        return StoredEncoder.of(file) if "encoder" in file.header else self.encoder

    @cached_property
    def features(self) -> CachedFeatures:
        stored = self.file_encoder

        @cache
        def reader() -> Reader:
            assert stored is not None
            narrow = learns_in_bf16(self.run) and stored.settings["hidden"] >= _LEAST_BF16_WIDTH
            return Reader.of(stored, BF16 if narrow else "highest", bulk=True)

        digests = backbone_digest(self.reference.file), stored.digest if stored else None
        return CachedFeatures(lambda: self.learner.lane(), reader, self._cache_folder, *digests)

    @cached_property
    def replies(self) -> ReplyCache:
        return ReplyCache(self._cache_folder, backbone_digest(self.reference.file))

    @property
    def _cache_folder(self) -> Path:
        return self.cache or self.folder / "states"

    def start_candidate(self) -> tuple[str, Json]:
        """Copy the earlier file, and return the new skill's prompt contract and origin."""
        file, inputs, frame = self.reference.file, self.inputs, self.frame
        shutil.copyfile(file.path, self.candidate)
        if self.encoder and "encoder" not in file.header:
            self.encoder.append_to(self.candidate)
        if sidecar := find_sidecar(file):
            shutil.copyfile(sidecar, self.candidate.with_name(sidecar.name))
        origin: Json = {
            "tool": f"cmfjax {cmfjax.__version__}",
            "examples_sha256": inputs.sha256["examples"],
            "frame": frame.habits and frame.habits.to_json(),
        }
        if inputs.exclusions:
            origin["exclude_general"] = [*inputs.exclusions]
        if self.router.min_recall:
            origin["min_recall"] = float(self.router.min_recall)
        if self.run.replace:
            origin["replaces"] = self.run.replace
        return frame.contract_for(row.request for row in inputs.train), origin
