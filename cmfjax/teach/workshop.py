"""What the stages of a run share: its data, its backbone, its caches and the file it builds."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cmfjax
from cmfjax import cmf
from cmfjax._io.files import Json, model_stem
from cmfjax._io.progress import Progress
from cmfjax.gates.fingerprint import backbone_digest
from cmfjax.gates.gate import gate_lanes
from cmfjax.model import bf16_compute
from cmfjax.model.chat.frame import Frame
from cmfjax.model.linear.narrow import has_bf16_units
from cmfjax.routing import Lanes
from cmfjax.routing.evidence import find_sidecar
from cmfjax.routing.fitting.states import StateCache
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.reply_cache import ReplyCache
from cmfjax.teach.settings import RouterSettings, RunSettings

# Narrower products gain nothing from bfloat16.
_LEAST_BF16_WIDTH = 256


def learns_in_bf16(run: RunSettings) -> bool:
    return run.precision is None and has_bf16_units()


@dataclass(frozen=True)
class Workshop:
    """Each part is made when a stage first asks, so a resumed run loads only what it needs."""

    run: RunSettings
    router: RouterSettings
    inputs: Inputs
    base: cmf.CmfFile | None
    folder: Path
    cache: Path | None
    keeps_work: bool
    progress: Progress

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
    def learner(self) -> Lanes:
        """The backbone as training and fitting run it. The gates judge the result on their own."""
        if not learns_in_bf16(self.run) or self.reference.config.hidden < _LEAST_BF16_WIDTH:
            return self.reference
        with bf16_compute():
            return gate_lanes(self.sealed, packed=self.run.packed)

    def release_learner(self) -> None:
        vars(self).pop("learner", None)

    @cached_property
    def states(self) -> StateCache:
        return StateCache(
            self.cache or self.folder / "states", backbone_digest(self.reference.file)
        )

    @cached_property
    def replies(self) -> ReplyCache:
        return ReplyCache(self.states.folder, self.states.backbone_digest)

    def start_candidate(self, frame: Frame) -> tuple[str, Json]:
        """Copy the earlier file, and return the new skill's prompt contract and origin."""
        file, inputs = self.reference.file, self.inputs
        shutil.copyfile(file.path, self.candidate)
        if sidecar := find_sidecar(file):
            shutil.copyfile(sidecar, self.candidate.with_name(sidecar.name))
        origin: Json = {
            "tool": f"cmfjax {cmfjax.__version__}",
            "examples_sha256": inputs.sha256["examples"],
            "frame": frame.habits and frame.habits.to_json(),
        }
        if inputs.exclusions:
            origin["exclude_general"] = [*inputs.exclusions]
        if self.run.replace:
            origin["replaces"] = self.run.replace
        return frame.contract_for(row.request for row in inputs.train), origin
