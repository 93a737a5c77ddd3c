"""The stages of `teach`, in order. Nothing takes the output's name until the last of them."""

import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import cmfjax
from cmfjax import cmf
from cmfjax.cmf.append import seal
from cmfjax.data.rows import distinct
from cmfjax.errors import InputError
from cmfjax.files import Json, refuse_existing, sha256_file, sha256_json
from cmfjax.gates import GateError, skill_gate
from cmfjax.gates.activation import passed
from cmfjax.gates.dumps import refuse_masks
from cmfjax.model import convert
from cmfjax.model.checkpoint import Checkpoint
from cmfjax.progress import Progress, silent
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import Evidence, find_sidecar
from cmfjax.routing.fit import FitSettings, Prompts, evidence_for_refit, fit_router
from cmfjax.routing.search import Fixed
from cmfjax.routing.thresholds import Goal
from cmfjax.skills.ffn_record import append_ffn_skill
from cmfjax.skills.ffn_training import Recipe
from cmfjax.teach import learning
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.gating import run_gates
from cmfjax.teach.inputs import Inputs, read_inputs
from cmfjax.teach.report import report_paths, write_report
from cmfjax.teach.verdicts import GUARD_ADVICE, claim, verdicts
from cmfjax.teach.workspace import Workspace, open_workspace

_REPORT_VERSION = 1
_ROUTER_PROMPTS = 1600


def teach(config: TeachConfig, *, overwrite: bool = False, progress: Progress = silent) -> Json:
    """Teach a skill, gate it, and write the model, its evidence sidecar and the report.

    Returns the report. Its `status` is `active` if every gate passed, `quarantine` if one failed,
    and `refused` if the guard stopped training, in which case no model is written.
    """
    refuse_existing(config.out, overwrite)
    base = _open_base(config)
    earlier = Evidence({})
    if base is not None:
        earlier = evidence_for_refit(base, [skill["id"] for skill in scored_classes(base.header)])
    inputs = read_inputs(config, earlier)
    settings = {key: str(v) if isinstance(v, Path) else v for key, v in asdict(config).items()}
    identity = sha256_json(
        [cmfjax.__version__, settings, inputs.digest(), _model_identity(config, base)]
    )
    with open_workspace(config.out.with_name(config.out.name + ".work"), identity) as work:
        candidate = work.folder / f"{config.out.stem}.candidate"
        report = {
            "version": _REPORT_VERSION,
            "skill": config.id,
            "config": settings,
            "data": inputs.describe(),
        }
        report |= _run_stages(config, inputs, base, candidate, work, progress)
        report |= {
            "pass": report["status"] == "active",
            "seconds": work.seconds,
            "out": None,
            "evidence": None,
            "reports": [str(path) for path in report_paths(config.out)],
        }
        if report["status"] != "refused":
            refuse_existing(config.out, overwrite)
            sidecar = find_sidecar(cmf.open(candidate))
            assert sidecar is not None
            report |= {
                "out": str(config.out),
                "evidence": str(shutil.copy(sidecar, config.out.parent)),
            }
        write_report(report, config.out)
        if report["out"]:
            candidate.replace(config.out)
    return report


def _open_base(config: TeachConfig) -> cmf.CmfFile | None:
    path = Path(config.model)
    if not path.is_file() and path.suffix != ".cmf":
        return None
    base = cmf.open(path)
    refuse_masks(base)
    if len(base.parts) > 1 or not base.vocab:
        raise InputError(f"{path} is sharded or embeds no tokenizer, so it cannot take a skill")
    if config.id in base.skills:
        raise InputError(f"{path} already has a skill {config.id!r}; choose another id")
    return base


def _model_identity(config: TeachConfig, base: cmf.CmfFile | None) -> object:
    if base is not None:
        return sha256_file(base.path)
    source = Checkpoint.open(config.model)
    weights = sorted({tensor.file for tensor in source.tensors.values()})
    return [
        source.arch,
        source.tokenizer_config,
        source.tokenizer.hex(),
        [*map(sha256_file, weights)],
    ]


def _run_stages(
    config: TeachConfig,
    inputs: Inputs,
    base: cmf.CmfFile | None,
    candidate: Path,
    work: Workspace,
    progress: Progress,
) -> Json:
    sealed = base.path if base and base.header.get("genome") else work.folder / "backbone.cmf"

    def make_genome() -> Json:
        if base and sealed != base.path:
            seal(shutil.copyfile(base.path, sealed), base.path.stem)
        elif base is None:
            convert(
                config.model,
                sealed,
                config.quant,
                overwrite=True,
                progress=progress,
            )
        return {}

    work.stage("convert", make_genome)
    reference = Lanes(sealed, packed=config.packed)
    backbone, recipe = reference.lane(), learning.make_recipe(config, inputs, reference.file)
    learning.check_lengths(config, inputs, backbone)
    replies = work.stage(
        "replies", lambda: learning.collect_replies(config, inputs, recipe, backbone, progress)
    )
    training = work.stage(
        "train",
        lambda: _train_and_append(config, inputs, recipe, reference, replies, candidate, progress),
    )
    header = reference.file.header
    report = {
        "model": {"genome": header["genome"], "provenance": header.get("provenance")},
        "training": training,
    }
    if training["failure"]:
        stopped = {
            "gate": "Guard",
            "pass": False,
            "evidence": training["failure"],
            "advice": GUARD_ADVICE,
        }
        return report | {
            "status": "refused",
            "verdicts": [stopped],
            "claim": "No skill was learned.",
        }

    router = work.stage("fit", lambda: _fit(config, inputs, reference, candidate, progress))
    was_active = [s["id"] for s in scored_classes(header) if s.get("status") == "active"]
    measured = work.stage(
        "gate", lambda: run_gates(config, inputs, reference, candidate, was_active, progress)
    )
    results = verdicts(measured["gates"], measured["earlier_skills"])
    status = "active" if all(result["pass"] for result in results) else "quarantine"
    statuses = work.stage("activate", lambda: _activate(candidate, config.id, status, measured))
    summary = {
        "status": status,
        "verdicts": results,
        "claim": claim(measured["gates"]),
        "skills": statuses,
    }
    return report | measured | summary | {"router": router}


def _train_and_append(
    config: TeachConfig,
    inputs: Inputs,
    recipe: Recipe,
    reference: Lanes,
    replies: Json,
    candidate: Path,
    progress: Progress,
) -> Json:
    trained = learning.learn(
        inputs, recipe, reference.lane(), replies, candidate.with_name("checkpoints"), progress
    )
    if not trained.log["failure"]:
        shutil.copyfile(reference.file.path, candidate)
        if sidecar := find_sidecar(reference.file):
            shutil.copyfile(sidecar, candidate.with_name(sidecar.name))
        origin = {
            "tool": f"cmfjax {cmfjax.__version__}",
            "examples_sha256": inputs.sha256["examples"],
            "steps": recipe.steps,
            "learning_rate": recipe.learning_rate,
            "seed": recipe.seed,
        }
        append_ffn_skill(candidate, config.id, trained.params, reference.frame.contract, origin)
    return trained.log | {"layers": list(recipe.layers)}


def _fit(
    config: TeachConfig, inputs: Inputs, reference: Lanes, candidate: Path, progress: Progress
) -> Json:
    # Calibration prompts come first, so that the limit on prompts only ever cuts training ones.
    by_hash = sorted(inputs.train, key=lambda row: row.digest[::-1])
    own = distinct([*inputs.calibration, *by_hash])[:_ROUTER_PROMPTS]
    skill = Prompts(
        own, inputs.sha256["examples"], [*inputs.train, *inputs.calibration], inputs.gate
    )
    general = Prompts(inputs.general, inputs.sha256["general"], inputs.general, inputs.general_gate)
    settings = FitSettings(
        phi_layer=config.phi_layer,
        fixed=Fixed(config.router_rank, config.router_margin),
        goal=Goal(config.false_accept_bound, len(distinct(inputs.general_gate))),
    )
    return fit_router(candidate, config.id, skill, general, settings, reference.lane(), progress)


def _activate(candidate: Path, skill_id: str, status: str, measured: Json) -> Json:
    gates = measured["gates"]
    skill_gate(candidate, skill_id, list(gates.values()), status)
    for name, recall in measured["earlier_skills"].items():
        reports = [gates["g3_false_accepts"], recall]
        if all(map(passed, [gates["g1"], gates["g2"], *reports])):
            with suppress(GateError):  # it stays stale, and the report says so
                skill_gate(candidate, name, reports, "active")
    return {name: skill.get("status") for name, skill in cmf.open(candidate).skills.items()}
