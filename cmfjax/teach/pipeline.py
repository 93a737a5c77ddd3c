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
from cmfjax.cmf.status import Status
from cmfjax.errors import CmfjaxError
from cmfjax.gates.checks.scorers import Custom, imported_metric
from cmfjax.gates.gate import Metric
from cmfjax.gates.table import read_all
from cmfjax.model.settings import Settings, computing_in
from cmfjax.routing.evidence import find_sidecar
from cmfjax.teach.config import TeachConfig
from cmfjax.teach.material import Material
from cmfjax.teach.preflight.machine import peak_memory
from cmfjax.teach.preparation import Prepared
from cmfjax.teach.report.notes import notes
from cmfjax.teach.report.page import report_paths, write_report
from cmfjax.teach.report.provenance import gate_uses, model_hashes
from cmfjax.teach.report.verdicts import GUARD_ADVICE, TUNING_ADVICE, claim
from cmfjax.teach.settings import GateSettings, part
from cmfjax.teach.stages.plan import plan_stages
from cmfjax.teach.work.replicas import open_replica, require_same_outcome
from cmfjax.teach.workshop import learns_in_bf16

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
    return teach_on(None, config, metric, overwrite, keep_work, cache, progress, notify)


def teach_on(
    material: Material | None,
    config: TeachConfig,
    metric: Metric | None,
    overwrite: bool,
    keep_work: bool,
    cache: StrPath | None,
    progress: Progress,
    notify: Callable[[str], object],
    about: Json | None = None,
) -> Json:
    """`teach`, on `material` if that has been chosen already. The report also holds `about`."""
    # Hosts that had cached different things would run different programs.
    folder = Path(cache) if cache and not hosts.several() else None
    with computing_in(config.precision):
        paths = (v for name, v in vars(config).items() if isinstance(v, Path) and name != "out")
        with hosts.together():
            refuse_existing(config.out, overwrite, paths)
            metric = metric or imported_metric(config.metric)
            config = replace(config, metric=f"own:{Custom(metric).name}") if metric else config
            prepared = Prepared.of(config, material, progress)
        report = _teach(
            prepared, metric, overwrite, keep_work, folder, progress, notify, about or {}
        )
    return hosts.from_leader(report)


def _teach(
    prepared: Prepared,
    metric: Metric | None,
    overwrite: bool,
    keep_work: bool,
    cache: Path | None,
    progress: Progress,
    notify: Callable[[str], object],
    about: Json,
) -> Json:
    config, inputs, method = prepared.config, prepared.inputs, prepared.method
    if metric:  # so that a faulty one fails now, and not after training
        Custom(metric).score(inputs.train[0].response or "", inputs.train[0])
    chosen = vars(config) | method.describe() | {"method": method.name}
    settings = {key: str(v) if isinstance(v, Path) else v for key, v in chosen.items()}
    settings["metric"] = Custom(metric).name if metric else config.metric
    hashes = model_hashes(config.model, prepared.base)
    if prepared.encoder:
        settings["encoder"], hashes["encoder"] = (
            prepared.encoder.settings["name"],
            prepared.encoder.digest,
        )
    running = [Settings.for_gates(config.packed).to_json(), learns_in_bf16(config)]
    sources = [inputs.digest(), hashes]
    identity = sha256_json([cmfjax.__version__, settings, running, sources, keep_work])
    folder = config.out.with_name(config.out.name + ".work")
    with open_replica(folder, identity, keep_work) as work, ExitStack() as publishing:
        shop = prepared.workshop(work.folder, cache, keep_work, progress)
        gates = part(config, GateSettings)
        done = work.run(*plan_stages(shop, method, gates, metric, notify, prepared.remarks))
        require_same_outcome(done)
        publishing.enter_context(hosts.together())
        if not hosts.is_leader():
            return {}
        report = {
            "version": _REPORT_VERSION,
            "skill": config.id,
            "config": settings,
            "method": {"name": method.name, "why": prepared.why},
            "data": shop.inputs.describe(),
            "model": done["convert"] | {"sha256": hashes},
        }
        report |= about | _findings(done, config.out.parent)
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


def _findings(done: Json, folder: Path) -> Json:
    training = done["train"]["log"] if "train" in done else None
    report: Json = {"training": training, "adapter": done.get("adopt"), "head": done.get("head")}
    if failure := (training or done.get("head", {}).get("log", {})).get("failure"):
        stopped = {
            "gate": "Guard",
            "title": "Guard",
            "pass": False,
            "evidence": failure,
            "advice": GUARD_ADVICE if training else TUNING_ADVICE,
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
