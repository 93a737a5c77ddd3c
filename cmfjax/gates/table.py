"""Every gate. A new one is a `Gate`, an entry here, and its name in the kinds that need it."""

import jax

from cmfjax._io.files import Json
from cmfjax.cmf import CmfFile
from cmfjax.cmf.kinds import kind_of
from cmfjax.engine.paths import describe_path
from cmfjax.gates.checks.genome import SameBytes
from cmfjax.gates.checks.identity import SameLogits
from cmfjax.gates.checks.quality import Quality
from cmfjax.gates.checks.route_eval import FalseAccepts, Recall
from cmfjax.gates.gate import Gate, Result
from cmfjax.gates.leakage import router_report
from cmfjax.routing import Lanes

G1, G2, FALSE_ACCEPTS, RECALL, QUALITY = (
    SameBytes(),
    SameLogits(),
    FalseAccepts(),
    Recall(),
    Quality(),
)
GATES: dict[str, Gate] = {gate.name: gate for gate in (G1, G2, FALSE_ACCEPTS, RECALL, QUALITY)}


def required(record: Json) -> list[Gate]:
    return [GATES[name] for name in kind_of(record).gates]


def recognise(report: Json) -> Result | None:
    return next((gate.read(report) for gate in GATES.values() if gate.wrote(report)), None)


def read_all(reports: object) -> dict[str, Result]:
    """From reports by the names of their gates, as records and journals hold them."""
    named = reports if isinstance(reports, dict) else {}
    return {n: GATES[n].read(r) for n, r in named.items() if n in GATES and isinstance(r, dict)}


def stored(record: Json) -> dict[str, Result]:
    gate = record.get("gate")
    return read_all(gate.get("gates") if isinstance(gate, dict) else None)


def path_difference(record: Json, here: Json) -> str | None:
    """How the forward path `here` differs from those on which a skill's G2 ran, if it does."""
    report = result.report if (result := stored(record).get(G2.name)) else {}
    runs = (run for run in (report, report.get("single")) if isinstance(run, dict))
    paths = [path for run in runs if isinstance(path := run.get("forward_path"), dict)]
    if not paths or any(path.get("fingerprint") == here["fingerprint"] for path in paths):
        return None
    gated = next((path for path in paths if path.get("rows") == here["rows"]), paths[0])
    key = next((key for key in here | gated if gated.get(key) != here.get(key)), "fingerprint")
    if key == "revision":
        return "on another version of the engine"
    return f"with {key} {gated.get(key)!s:.80}, and this is {here.get(key)}"


def other_path_warnings(lanes: Lanes, rows: int | None = None) -> list[str]:
    """For users who run a file in other arithmetic than its router and its gates had."""
    here, found = describe_path(lanes.config, rows), other_backend_warnings(lanes.file)
    for name in lanes.policy.candidates:
        if difference := path_difference(lanes.file.skill(name), here):
            remedy = "`cmfjax regate` renews the proof on this path"
            return [*found, f"{name} was gated {difference}; {remedy}"]
    return found


def other_backend_warnings(file: CmfFile) -> list[str]:
    fitted, here = router_report(file).get("phi_backend"), jax.default_backend()
    warning = (
        f"φ was fitted on the {fitted} backend, and this is {here}; a prompt near the threshold "
        "may take another lane, so run route-eval here"
    )
    return [warning] if fitted and fitted != here else []
