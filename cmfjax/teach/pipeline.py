"""`teach`: run its plan, then publish. Nothing takes the output's name until the very end."""

import shutil
from dataclasses import asdict
from pathlib import Path

import cmfjax
from cmfjax import cmf
from cmfjax.errors import InputError
from cmfjax.files import Json, refuse_existing, sha256_file, sha256_json
from cmfjax.gates.dumps import refuse_masks
from cmfjax.model.checkpoint import Checkpoint
from cmfjax.progress import Progress, silent
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import Evidence, find_sidecar
from cmfjax.routing.fit import evidence_for_refit
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.inputs import read_inputs
from cmfjax.teach.report import report_paths, write_report
from cmfjax.teach.stages import PLAN, Stages
from cmfjax.teach.verdicts import GUARD_ADVICE, claim
from cmfjax.teach.workspace import open_workspace

_REPORT_VERSION = 1


def teach(
    config: TeachConfig,
    *,
    overwrite: bool = False,
    keep_work: bool = False,
    progress: Progress = silent,
) -> Json:
    """Teach a skill, gate it, and write the model, its evidence sidecar and the report.

    Returns the report. Its `status` is `active` if every gate passed, `quarantine` if one failed,
    and `refused` if the guard stopped training, in which case no model is written.
    `keep_work` records training for `replay_training`, and leaves the work folder in place.
    """
    refuse_existing(config.out, overwrite)
    base = _open_base(config)
    earlier = Evidence({})
    if base is not None:
        earlier = evidence_for_refit(base, [skill["id"] for skill in scored_classes(base.header)])
    inputs = read_inputs(config, earlier)
    settings = {key: str(v) if isinstance(v, Path) else v for key, v in asdict(config).items()}
    identity = sha256_json(
        [cmfjax.__version__, settings, inputs.digest(), _model_identity(config, base), keep_work]
    )
    folder = config.out.with_name(config.out.name + ".work")
    with open_workspace(folder, identity, keep_work) as work:
        stages = Stages(config, inputs, base, folder, keep_work, progress)
        done = work.run(PLAN, {name: getattr(stages, name) for name in PLAN.nodes})
        report = {
            "version": _REPORT_VERSION,
            "skill": config.id,
            "config": settings,
            "data": inputs.describe(),
        }
        report |= _findings(done)
        report |= {
            "pass": report["status"] == "active",
            "seconds": work.seconds,
            "out": None,
            "evidence": None,
            "reports": [str(path) for path in report_paths(config.out)],
        }
        if report["status"] != "refused":
            refuse_existing(config.out, overwrite)
            sidecar = find_sidecar(cmf.open(stages.candidate))
            assert sidecar is not None
            report |= {
                "out": str(config.out),
                "evidence": str(shutil.copy(sidecar, config.out.parent)),
            }
        write_report(report, config.out)
        if report["out"]:
            work.retire()
            stages.candidate.replace(config.out)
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


def _findings(done: Json) -> Json:
    training = done["train"]["log"]
    report = {"model": done["convert"], "training": training}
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
    summary = {"claim": claim(done["gate"]["gates"]), "router": done["fit"]}
    return report | done["gate"] | done["activate"] | summary
