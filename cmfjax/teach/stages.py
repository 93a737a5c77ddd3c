"""The plan of `teach`, and the work of each node. Any of them may be killed and run again."""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

import cmfjax
from cmfjax import cmf
from cmfjax.cmf.append import seal
from cmfjax.cmf.status import Status
from cmfjax.data import Row
from cmfjax.data.conversations import user_turns
from cmfjax.data.rows import distinct, shuffled
from cmfjax.files import Json, model_stem
from cmfjax.gates.fingerprint import backbone_digest
from cmfjax.gates.gate import Metric, gate_lanes, share_backbone
from cmfjax.gates.lifecycle.activation import set_status
from cmfjax.gates.lifecycle.regate import reactivate
from cmfjax.gates.lifecycle.versions import append_version
from cmfjax.gates.table import FALSE_ACCEPTS, RECALL, read_all
from cmfjax.model import bf16_compute, convert
from cmfjax.model.chat.frame import Frame
from cmfjax.packing import Example
from cmfjax.progress import Progress
from cmfjax.replay import Plan
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import find_sidecar
from cmfjax.routing.fitting.fit import FitSettings, Prompts, fit_router, last_fifth, trial_layers
from cmfjax.routing.fitting.follow_ups import continuing, fit_follow_ups, store_follow_ups
from cmfjax.routing.fitting.search import Fixed
from cmfjax.routing.fitting.states import StateCache
from cmfjax.routing.fitting.thresholds import Goal
from cmfjax.routing.fitting.widening import SKILL_VARIANTS, readable_variants
from cmfjax.routing.phi import phi_spec
from cmfjax.skills.labels.fitting import fit_head
from cmfjax.skills.labels.record import append_label_skill, state_layers
from cmfjax.skills.lora.adapter import Adapter, append_adapter
from cmfjax.skills.tuning.training import Recipe, train_skill
from cmfjax.teach import learning
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.gating import run_gates
from cmfjax.teach.inputs import Inputs
from cmfjax.teach.machine import return_freed_memory
from cmfjax.teach.planning import CALIBRATION_ROWS, learns_in_bf16, make_recipe, watches_task
from cmfjax.teach.preflight import preflight
from cmfjax.teach.replies import ReplyCache
from cmfjax.teach.retraining import CHECKPOINTS, describe_training
from cmfjax.teach.verdicts import is_unchanged, verdicts


def _in_order(*nodes: str) -> Plan:
    conditions = {"train": {"cond": "!train.log.failure"}}
    edges = [{"src": src, "dst": dst} | conditions.get(src, {}) for src, dst in pairwise(nodes)]
    return Plan.from_json({"nodes": list(nodes), "edges": edges})


PLAN = _in_order("convert", "preflight", "replies", "train", "fit", "gate", "activate")
LABELS_PLAN = _in_order("convert", "preflight", "head", "fit", "gate", "activate")
ADAPTER_PLAN = _in_order("convert", "preflight", "adopt", "fit", "gate", "activate")
# Narrower products gain nothing from bfloat16.
_LEAST_BF16_WIDTH = 256


@dataclass(frozen=True)
class Stages:
    """One method for each node of a plan. `done` holds the results of the earlier ones."""

    config: TeachConfig
    inputs: Inputs
    base: cmf.CmfFile | None
    folder: Path
    replayable: bool
    progress: Progress
    notify: Callable[[str], object]
    adapter: Adapter | None
    metric: Metric | None
    cache: Path | None

    @property
    def plan(self) -> Plan:
        if self.adapter:
            return ADAPTER_PLAN
        return LABELS_PLAN if self.config.method == "labels" else PLAN

    @property
    def candidate(self) -> Path:
        return self.folder / f"{model_stem(self.config.out)}.candidate"

    @property
    def finished(self) -> Path:
        """The model to publish. For a replacement, the candidate was only a trial."""
        return self.candidate.with_suffix(".swapped") if self.config.replace else self.candidate

    @property
    def _sealed(self) -> Path:
        if self.base and self.base.header.get("genome"):
            return self.base.path
        return self.folder / "backbone.cmf"

    @cached_property
    def _reference(self) -> Lanes:
        return gate_lanes(self._sealed, packed=self.config.packed)

    @cached_property
    def _learner(self) -> Lanes:
        """The backbone as training and fitting run it. The gates judge the result on their own."""
        if not learns_in_bf16(self.config) or self._reference.config.hidden < _LEAST_BF16_WIDTH:
            return self._reference
        with bf16_compute():
            return gate_lanes(self._sealed, packed=self.config.packed)

    @cached_property
    def _frame(self) -> Frame:
        """The frame that the skill learns, with its system prompt if it has one."""
        frames, adopted = self._reference.frames, self.adapter is not None
        return frames.for_learning(self.inputs.train, self.config.frame, adopted)

    @cached_property
    def _task(self) -> list[Example]:
        return learning.task_examples(self.inputs.train, self._frame)

    @cached_property
    def _recipe(self) -> Recipe:
        return make_recipe(self.config, self.inputs.train, self._task, self._reference.file)

    @cached_property
    def _states(self) -> StateCache:
        file, depth = self._reference.file, self._reference.config.layers
        # The head's pass goes through the layers that the router will try.
        also = [*state_layers(depth), *trial_layers(last_fifth(depth).start)] * (
            self.plan is LABELS_PLAN
        )
        return StateCache(self.cache or self.folder / "states", backbone_digest(file), also)

    @cached_property
    def _replies(self) -> ReplyCache:
        return ReplyCache(self._states.folder, self._states.backbone_digest)

    def convert(self, done: Json) -> Json:
        config, base, sealed = self.config, self.base, self._sealed
        if base is None:
            convert(config.model, sealed, config.quant, overwrite=True, progress=self.progress)
        elif sealed != base.path:
            seal(shutil.copyfile(base.path, sealed), base.path.stem)
        header = cmf.open(sealed).header
        return {"genome": header["genome"], "provenance": header.get("provenance")}

    def preflight(self, done: Json) -> Json:
        if self.adapter:
            self.adapter.check_fits(self._reference.file)
        recipe = self._recipe if self.plan is PLAN else None
        adapter_bytes = self.adapter.nbytes if self.adapter else 0
        estimate = preflight(
            self.config, self.inputs, self._reference, recipe, adapter_bytes, self._frame
        )
        for line in estimate["lines"]:
            self.notify(line)
        return estimate

    def adopt(self, done: Json) -> Json:
        assert self.adapter is not None
        append_adapter(self.candidate, self.config.id, self.adapter, *self._start_candidate())
        return self.adapter.describe()

    def head(self, done: Json) -> Json:
        config, inputs, backbone = self.config, self.inputs, self._learner.lane()
        rows = [*inputs.train, *inputs.calibration]
        prefix = phi_spec(self._reference.frames.classic, 0)["prefix_ids"]
        # The router's own variants, so that each is run once.
        count = SKILL_VARIANTS * config.router_variants
        variants = readable_variants(backbone, prefix, inputs.for_router, count)
        texts = [row.prompt for row in rows] + [variant.text for variant in variants]
        near = [row.prompt for row in inputs.near_miss]
        layers = state_layers(backbone.config.layers)
        phi = self._states.compute_phi(backbone, texts + near, layers, prefix, self.progress)
        states, near_states = np.split(np.concatenate([*phi.values()], 1), [len(texts)])
        fitted = fit_head(
            rows,
            states,
            len(distinct(inputs.gate)),
            config.min_precision,
            self.progress,
            variants,
            near_states,
            config.decline_share,
        )
        append_label_skill(self.candidate, config.id, fitted, prefix, *self._start_candidate())
        return fitted.measured

    def replies(self, done: Json) -> Json:
        if watches_task(self.config):
            rows = shuffled(self.inputs.calibration or self.inputs.train)[: self.config.anchors]
            pairs = [(e.prompt, e.reply) for e in learning.task_examples(rows, self._frame)]
            return {"anchors": pairs, "retention": pairs[:1]}
        backbone, recipe = learning.in_bare_frame(self._learner.lane(), self._frame), self._recipe
        return learning.collect_replies(
            self.config, self.inputs, recipe, backbone, self._replies, self.progress
        )

    def train(self, done: Json) -> Json:
        learner, recipe, task = self._learner, self._recipe, self._task
        held_out = shuffled(self.inputs.calibration)[:CALIBRATION_ROWS]
        trained = train_skill(
            learner.lane(),
            task,
            *learning.general_examples(done["replies"]),
            recipe,
            self.folder / CHECKPOINTS,
            self.progress,
            replayable=self.replayable,
            calibration=learning.task_examples(held_out, self._frame),
            max_seconds=60 * (self.config.max_minutes or math.inf),
        )
        if not trained.log["failure"]:
            contract, origin = self._start_candidate()
            origin |= {key: getattr(recipe, key) for key in ("steps", "learning_rate", "seed")}
            recipe.method.append(self.candidate, self.config.id, trained.params, contract, origin)
        shape = {"layers": list(recipe.layers), "rank": recipe.rank}
        result = {"log": trained.log | shape | {"precision": learner.config.precision}}
        if self.replayable:
            result["replay"] = describe_training(self.folder, learner, recipe, task)
        return result

    def _start_candidate(self) -> tuple[str, Json]:
        """Copy the earlier file, and return the new skill's prompt contract and origin."""
        reference, replaces = self._reference, self.config.replace
        shutil.copyfile(reference.file.path, self.candidate)
        if sidecar := find_sidecar(reference.file):
            shutil.copyfile(sidecar, self.candidate.with_name(sidecar.name))
        origin: Json = {
            "tool": f"cmfjax {cmfjax.__version__}",
            "examples_sha256": self.inputs.sha256["examples"],
            "frame": self._frame.habits and self._frame.habits.to_json(),
        }
        if self.config.exclude_general:
            origin["exclude_general"] = [*self.config.exclude_general]
        contract = self._frame.contract_for(row.request for row in self.inputs.train)
        return contract, origin | ({"replaces": replaces} if replaces else {})

    def fit(self, done: Json) -> Json:
        return_freed_memory()
        config, inputs = self.config, self.inputs
        seen = [*inputs.train, *inputs.calibration]
        skill = Prompts(
            inputs.for_router, inputs.sha256["examples"], seen, _for_evidence(inputs.gate)
        )

        def left_alone(name: str) -> Prompts:
            rows, gate = inputs.sets[name], inputs.sets[f"{name}_gate"]
            return Prompts(rows, inputs.sha256[name], rows, _for_evidence(gate))

        settings = FitSettings(
            phi_layer=config.phi_layer,
            fixed=Fixed(config.router_rank, config.router_margin),
            goal=Goal(config.false_accept_bound, len(distinct(inputs.general_gate))),
            widen=config.router_variants,
            besides=inputs.besides,
            excluded={row.digest for row in inputs.excluded},
        )
        # A label head turns near misses away itself, at less cost in recall than the router.
        routes_near_misses = inputs.near_miss and self.plan is not LABELS_PLAN
        fitted = fit_router(
            self.candidate,
            config.id,
            skill,
            left_alone("general"),
            settings,
            self._learner.lane(),
            self.progress,
            near_miss=left_alone("near_miss") if routes_near_misses else None,
            leave_out=[config.replace] if config.replace else [],
            read_phi=self._states.compute_phi,
        )
        self._fit_follow_ups(seen)
        return fitted

    def _fit_follow_ups(self, taught: Sequence[Row]) -> None:
        """Only if the gate has conversations with which to measure the rule."""
        inputs, skill = self.inputs, self.config.id
        if not any(user_turns(row.request) for row in taught):
            return
        lanes = gate_lanes(self.candidate, include_quarantine=True, packed=self.config.packed)
        share_backbone(lanes, self._reference)
        if not continuing(lanes, skill, [*inputs.gate, *inputs.follow_up_gate]):
            return
        if rule := fit_follow_ups(lanes, skill, taught, inputs.general):
            store_follow_ups(lanes.file, skill, rule)

    def gate(self, done: Json) -> Json:
        vars(self).pop("_learner", None)  # its weights make room for the gates'
        return_freed_memory()
        config, reference = self.config, self._reference
        staying = [
            skill["id"]
            for skill in scored_classes(reference.file.header)
            if Status.ACTIVE.holds(skill) and skill["id"] != config.replace
        ]
        return run_gates(
            config,
            self.inputs,
            reference,
            self.candidate,
            staying,
            self.metric,
            self.progress,
            self.cache,
            self._replies,
        )

    def activate(self, done: Json) -> Json:
        results = read_all(done["gate"]["gates"])
        earlier = {name: RECALL.read(r) for name, r in done["gate"]["earlier_skills"].items()}
        passed = all(result.passed for result in (*results.values(), *earlier.values()))
        status = Status.ACTIVE if passed else Status.QUARANTINE
        set_status(self.candidate, self.config.id, [*results.values()], status)
        if is_unchanged(results):
            # One that fails stays stale, and the report says so.
            reactivate(self.candidate, [results[FALSE_ACCEPTS.name]], earlier)
        if self.config.replace:
            shutil.copyfile(self._sealed, self.finished)
            append_version(self.finished, self.candidate, self.config.id)
        skills = cmf.open(self.finished).skills
        statuses = {name: skill.get("status") for name, skill in skills.items()}
        return {"status": status.value, "verdicts": verdicts(results, earlier), "skills": statuses}


def _for_evidence(rows: Sequence[Row]) -> list[Row]:
    """The sidecar serves the router, which reads only a conversation's last message."""
    return [row.asking(row.prompt) for row in rows]
