"""The stages of a run, in order."""

import shutil
from collections.abc import Callable, Sequence
from itertools import pairwise

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.cmf.append import seal
from cmfjax.gates.gate import Metric
from cmfjax.model import convert
from cmfjax.replay import Plan
from cmfjax.teach.methods.method import Method
from cmfjax.teach.preflight.estimate import preflight
from cmfjax.teach.settings import GateSettings
from cmfjax.teach.stages.activation import activate
from cmfjax.teach.stages.fitting import fit
from cmfjax.teach.stages.gating import run_gates
from cmfjax.teach.work.workspace import Stage
from cmfjax.teach.workshop import Workshop


def plan_stages(
    shop: Workshop,
    method: Method,
    gates: GateSettings,
    metric: Metric | None,
    notify: Callable[[str], object],
    remarks: Sequence[str],
) -> tuple[Plan, dict[str, Stage]]:
    """`remarks` wait for the preflight, so that bad input gets its error alone."""

    def estimate(done: Json) -> Json:
        found = preflight(shop, method, gates.identity_tokens)
        for line in [*remarks, *found["lines"]]:
            notify(line)
        return found

    learning = method.stages(shop)
    stages: dict[str, Stage] = {
        "convert": lambda _: seal_backbone(shop),
        "preflight": estimate,
        **learning,
        "fit": lambda _: fit(shop, method.routes_near_misses),
        "gate": lambda _: run_gates(shop, gates, metric),
        "activate": lambda done: activate(shop, done["gate"]),
    }
    learned = {"fit": {"cond": f"!{[*learning][-1]}.log.failure"}}
    edges = [{"src": src, "dst": dst} | learned.get(dst, {}) for src, dst in pairwise(stages)]
    return Plan.from_json({"nodes": [*stages], "edges": edges}), stages


def seal_backbone(shop: Workshop) -> Json:
    run, base, sealed = shop.run, shop.base, shop.sealed
    if base is None:
        convert(run.model, sealed, run.quant, overwrite=True, progress=shop.progress)
    elif sealed != base.path:
        seal(shutil.copyfile(base.path, sealed), base.path.stem)
    header = cmf.open(sealed).header
    return {"genome": header["genome"], "provenance": header.get("provenance")}
