"""The plan of `teach`, and the work of each node. Any of them may be killed and run again."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cmfjax
from cmfjax import cmf
from cmfjax.cmf.append import seal
from cmfjax.data.rows import distinct, shuffled
from cmfjax.files import Json
from cmfjax.gates import GateError, skill_gate
from cmfjax.gates.activation import passed
from cmfjax.model import convert
from cmfjax.progress import Progress
from cmfjax.replay import Plan
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import find_sidecar
from cmfjax.routing.fit import FitSettings, Prompts, fit_router
from cmfjax.routing.search import Fixed
from cmfjax.routing.thresholds import Goal
from cmfjax.skills.ffn_record import append_ffn_skill
from cmfjax.skills.ffn_training import Recipe, train_ffn_skill
from cmfjax.teach import learning
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.gating import run_gates
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.retraining import CHECKPOINTS, describe_training
from cmfjax.teach.verdicts import verdicts

_ROUTER_PROMPTS = 1600

PLAN = Plan.from_json(
    {
        "nodes": ["convert", "replies", "train", "fit", "gate", "activate"],
        "edges": [
            {"src": "convert", "dst": "replies"},
            {"src": "replies", "dst": "train"},
            {"src": "train", "dst": "fit", "cond": "!train.log.failure"},
            {"src": "fit", "dst": "gate"},
            {"src": "gate", "dst": "activate"},
        ],
    }
)


@dataclass(frozen=True)
class Stages:
    """One method for each node of `PLAN`. `done` holds the results of the earlier ones."""

    config: TeachConfig
    inputs: Inputs
    base: cmf.CmfFile | None
    folder: Path
    replayable: bool
    progress: Progress

    @property
    def candidate(self) -> Path:
        return self.folder / f"{self.config.out.stem}.candidate"

    @property
    def _sealed(self) -> Path:
        if self.base and self.base.header.get("genome"):
            return self.base.path
        return self.folder / "backbone.cmf"

    @cached_property
    def _reference(self) -> Lanes:
        return Lanes(self._sealed, packed=self.config.packed)

    @cached_property
    def _recipe(self) -> Recipe:
        return learning.make_recipe(self.config, self.inputs, self._reference.file)

    def convert(self, done: Json) -> Json:
        config, base, sealed = self.config, self.base, self._sealed
        if base is None:
            convert(config.model, sealed, config.quant, overwrite=True, progress=self.progress)
        elif sealed != base.path:
            seal(shutil.copyfile(base.path, sealed), base.path.stem)
        header = cmf.open(sealed).header
        return {"genome": header["genome"], "provenance": header.get("provenance")}

    def replies(self, done: Json) -> Json:
        backbone, recipe = self._reference.lane(), self._recipe
        learning.check_lengths(self.config, self.inputs, backbone)
        return learning.collect_replies(self.config, self.inputs, recipe, backbone, self.progress)

    def train(self, done: Json) -> Json:
        reference, recipe = self._reference, self._recipe
        task = learning.task_examples(self.inputs, reference.lane())
        trained = train_ffn_skill(
            reference.lane(),
            task,
            *learning.general_examples(done["replies"]),
            recipe,
            self.folder / CHECKPOINTS,
            self.progress,
            replayable=self.replayable,
        )
        if not trained.log["failure"]:
            shutil.copyfile(reference.file.path, self.candidate)
            if sidecar := find_sidecar(reference.file):
                shutil.copyfile(sidecar, self.candidate.with_name(sidecar.name))
            origin = {
                "tool": f"cmfjax {cmfjax.__version__}",
                "examples_sha256": self.inputs.sha256["examples"],
                "steps": recipe.steps,
                "learning_rate": recipe.learning_rate,
                "seed": recipe.seed,
            }
            contract = reference.frame.contract
            append_ffn_skill(self.candidate, self.config.id, trained.params, contract, origin)
        result = {"log": trained.log | {"layers": list(recipe.layers)}}
        if self.replayable:
            packed = self.config.packed
            result["replay"] = describe_training(self.folder, self._sealed, packed, recipe, task)
        return result

    def fit(self, done: Json) -> Json:
        config, inputs = self.config, self.inputs
        # Calibration prompts come first, so that the limit on prompts only ever cuts training ones.
        own = distinct([*inputs.calibration, *shuffled(inputs.train)])[:_ROUTER_PROMPTS]
        skill = Prompts(
            own, inputs.sha256["examples"], [*inputs.train, *inputs.calibration], inputs.gate
        )
        general = Prompts(
            inputs.general, inputs.sha256["general"], inputs.general, inputs.general_gate
        )
        settings = FitSettings(
            phi_layer=config.phi_layer,
            fixed=Fixed(config.router_rank, config.router_margin),
            goal=Goal(config.false_accept_bound, len(distinct(inputs.general_gate))),
        )
        lane = self._reference.lane()
        return fit_router(self.candidate, config.id, skill, general, settings, lane, self.progress)

    def gate(self, done: Json) -> Json:
        earlier = scored_classes(self._reference.file.header)
        was_active = [skill["id"] for skill in earlier if skill.get("status") == "active"]
        return run_gates(
            self.config, self.inputs, self._reference, self.candidate, was_active, self.progress
        )

    def activate(self, done: Json) -> Json:
        gates, earlier = done["gate"]["gates"], done["gate"]["earlier_skills"]
        results = verdicts(gates, earlier)
        status = "active" if all(result["pass"] for result in results) else "quarantine"
        skill_gate(self.candidate, self.config.id, list(gates.values()), status)
        for name, recall in earlier.items():
            reports = [gates["g3_false_accepts"], recall]
            if all(map(passed, [gates["g1"], gates["g2"], *reports])):
                with suppress(GateError):  # it stays stale, and the report says so
                    skill_gate(self.candidate, name, reports, "active")
        skills = cmf.open(self.candidate).skills
        statuses = {name: skill.get("status") for name, skill in skills.items()}
        return {"status": status, "verdicts": results, "skills": statuses}
