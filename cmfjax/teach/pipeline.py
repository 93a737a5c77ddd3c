"""`teach`: run its plan, then publish. Nothing takes the output's name until the very end."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import cmfjax
from cmfjax import cmf
from cmfjax._io import hosts
from cmfjax._io.files import Json, StrPath, model_stem, publish_copy, refuse_existing, sha256_json
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.kinds import LOOKUP, kind_of
from cmfjax.cmf.status import Status
from cmfjax.errors import CmfjaxError, InputError
from cmfjax.gates.checks.scorers import Custom
from cmfjax.gates.dumps import refuse_masks
from cmfjax.gates.gate import Metric
from cmfjax.gates.leakage import require_gate_rows
from cmfjax.gates.lifecycle.versions import current_version, next_version
from cmfjax.gates.table import read_all
from cmfjax.model.settings import Settings, computing_in
from cmfjax.routing.descriptors import scored_classes
from cmfjax.routing.evidence import Evidence, find_sidecar
from cmfjax.routing.fitting.fit import evidence_for_refit
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.inputs import Inputs, read_inputs
from cmfjax.teach.methods.choice import choose_method, unused_settings
from cmfjax.teach.preflight.machine import peak_memory
from cmfjax.teach.report.notes import notes
from cmfjax.teach.report.page import report_paths, write_report
from cmfjax.teach.report.provenance import gate_uses, model_hashes
from cmfjax.teach.report.verdicts import GUARD_ADVICE, claim
from cmfjax.teach.settings import DataSettings, GateSettings, RouterSettings, RunSettings, part
from cmfjax.teach.stages.plan import plan_stages
from cmfjax.teach.work.replicas import open_replica, require_same_outcome
from cmfjax.teach.workshop import Workshop, learns_in_bf16

_REPORT_VERSION = 1


def teach(
    config: TeachConfig,
    *,
    metric: Metric | None = None,
    overwrite: bool = False,
    keep_work: bool = False,
    cache: StrPath | None = None,
    progress: Progress = silent,
    notify: Callable[[str], object] = lambda line: None,
) -> Json:
    """Teach a skill, gate it, and write the model, its evidence sidecar and the report.

    Returns the report. Its `status` is `active` if every gate passed, `quarantine` if one failed,
    and `refused` if the guard stopped training, in which case no model is written.

    Under `jax.distributed`, every host calls it with the same arguments, and gets host 0's report.

    Args:
        metric: The quality gate's, in place of `config.metric`: a function `(answer, row)` whose
            higher scores are better.
        keep_work: Record training for `replay_training`, and leave the work folder in place.
        cache: A folder for the base model's φ, replies and digests of logits, up to 1 GiB.
        notify: Gets each line of the preflight, before the long work begins.
    """
    # Hosts that had cached different things would run different programs.
    folder = Path(cache) if cache and not hosts.several() else None
    with computing_in(config.precision):
        report = _teach(config, metric, overwrite, keep_work, folder, progress, notify)
    return hosts.from_leader(report)


def _teach(
    config: TeachConfig,
    metric: Metric | None,
    overwrite: bool,
    keep_work: bool,
    cache: Path | None,
    progress: Progress,
    notify: Callable[[str], object],
) -> Json:
    paths = (
        value for name, value in vars(config).items() if isinstance(value, Path) and name != "out"
    )
    with hosts.together():
        refuse_existing(config.out, overwrite, paths)
        base = _open_base(config)
        config = _with_earlier_exclusions(_resolve_ids(config, base), base)
        inputs = _read_inputs(config, base)
        method, why = choose_method(config, inputs.train)
    if metric:  # so that a faulty one fails now, and not after training
        Custom(metric).score(inputs.train[0].response or "", inputs.train[0])
    remarks = [why] if why else []
    if unused := unused_settings(config, method.name):
        remarks.append(f"Unused settings, which belong to other methods: {', '.join(unused)}.")
    run, router = part(config, RunSettings), part(config, RouterSettings)
    chosen = vars(config) | method.describe() | {"method": method.name}
    settings = {key: str(v) if isinstance(v, Path) else v for key, v in chosen.items()}
    settings["metric"] = Custom(metric).name if metric else config.metric
    hashes = model_hashes(config.model, base)
    running = [Settings.for_gates(config.packed).to_json(), learns_in_bf16(run)]
    sources = [inputs.digest(), hashes]
    identity = sha256_json([cmfjax.__version__, settings, running, sources, keep_work])
    folder = config.out.with_name(config.out.name + ".work")
    with open_replica(folder, identity, keep_work) as work, ExitStack() as publishing:
        shop = Workshop(run, router, inputs, base, work.folder, cache, keep_work, progress)
        gates = part(config, GateSettings)
        done = work.run(*plan_stages(shop, method, gates, metric, notify, remarks))
        require_same_outcome(done)
        publishing.enter_context(hosts.together())
        if not hosts.is_leader():
            return {}
        report = {
            "version": _REPORT_VERSION,
            "skill": config.id,
            "config": settings,
            "method": {"name": method.name, "why": why},
            "data": inputs.describe(),
            "model": done["convert"] | {"sha256": hashes},
        }
        report |= _findings(done, config.out.parent)
        report["notes"] = [] if report["status"] == "refused" else notes(report)
        out = config.out if Status.ACTIVE.holds(report) else _beside_any_active(config.out)
        report |= {
            "pass": Status.ACTIVE.holds(report),
            "preflight": done["preflight"],
            "seconds": work.seconds,
            "peak_memory": peak_memory(),
            "out": None,
            "evidence": None,
            "reports": [str(path) for path in report_paths(out)],
        }
        if report["status"] != "refused":
            refuse_existing(config.out, overwrite)
            sidecar = find_sidecar(cmf.open(shop.finished))
            assert sidecar is not None
            report |= {
                "out": str(out),
                "evidence": str(publish_copy(sidecar, out.parent)),
            }
        write_report(report, out)
        if report["out"]:
            work.retire()
            shop.finished.replace(out)
    return report


def _beside_any_active(out: Path) -> Path:
    """Where a failed run goes: never over a model with an active skill, or its report."""
    with suppress(CmfjaxError):
        if any(map(Status.ACTIVE.holds, cmf.open(out).skills.values())):
            return out.with_name(f"{model_stem(out)}.failed.cmf")
    return out


def _open_base(config: TeachConfig) -> cmf.CmfFile | None:
    path = Path(config.model)
    if not path.is_file() and path.suffix != ".cmf":
        return None
    base = cmf.open(path)
    refuse_masks(base)
    if len(base.parts) > 1 or not base.vocab:
        raise InputError(f"{path} is sharded or embeds no tokenizer, so it cannot take a skill")
    return base


def _resolve_ids(config: TeachConfig, base: cmf.CmfFile | None) -> TeachConfig:
    """`config` with the version that is to be replaced, and an id that is free."""
    if config.replace is not None:
        if base is None:
            raise InputError("--replace needs --model to be the .cmf file that holds the skill")
        current = current_version(base, config.replace)
        if kind_of(base.skill(current)) is LOOKUP:
            raise InputError(f"{current!r} is a table, which teach cannot replace")
        new_id = next_version(base, current) if config.id == config.replace else config.id
        config = replace(config, id=new_id, replace=current)
    if base is not None and config.id in base.skills:
        raise InputError(
            f"{base.path} already has a skill {config.id!r}; choose another id, "
            f"or update it with --replace {config.id}"
        )
    return config


def _with_earlier_exclusions(config: TeachConfig, base: cmf.CmfFile | None) -> TeachConfig:
    """Built-in prompts that an active skill is meant to take are not general for later ones."""
    terms = list(config.exclude_general)
    for skill in scored_classes(base.header) if base else ():
        if Status.ACTIVE.holds(skill) and isinstance(origin := skill.get("origin"), dict):
            terms += origin.get("exclude_general", [])
    return replace(config, exclude_general=tuple(dict.fromkeys(terms)))


def _read_inputs(config: TeachConfig, base: cmf.CmfFile | None) -> Inputs:
    data, router = part(config, DataSettings), part(config, RouterSettings)
    if base is None:
        return read_inputs(data, router, Evidence({}))
    ranked = [skill["id"] for skill in scored_classes(base.header)]
    staying = [name for name in ranked if name != config.replace]
    evidence = evidence_for_refit(base, ranked)
    require_gate_rows(evidence, [name for name in staying if Status.ACTIVE.holds(base.skill(name))])
    return read_inputs(data, router, evidence, staying)


def _findings(done: Json, folder: Path) -> Json:
    training = done["train"]["log"] if "train" in done else None
    report: Json = {"training": training, "adapter": done.get("adopt"), "head": done.get("head")}
    if training and training["failure"]:
        stopped = {
            "gate": "Guard",
            "title": "Guard",
            "pass": False,
            "evidence": training["failure"],
            "advice": GUARD_ADVICE,
        }
        return report | {
            "status": "refused",
            "verdicts": [stopped],
            "claim": "No skill was learned.",
        }
    measured = done["gate"]
    report |= measured | done["activate"]
    return report | {
        "claim": claim(read_all(measured["gates"]), measured["near_misses"]),
        "router": done["fit"],
        "forward_path": measured["gates"]["g2"]["forward_path"],
        "gate_uses": gate_uses(measured, folder),
    }
