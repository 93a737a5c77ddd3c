"""Every gate. A new one is a `Gate`, an entry here, and its name in the kinds that need it."""

from cmfjax.cmf.kinds import kind_of
from cmfjax.files import Json
from cmfjax.gates.checks.genome import SameBytes
from cmfjax.gates.checks.identity import SameLogits
from cmfjax.gates.checks.quality import Quality
from cmfjax.gates.checks.route_eval import FalseAccepts, Recall
from cmfjax.gates.gate import Gate, Result
from cmfjax.model.decode.paths import ForwardPath, describe_path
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


def other_path_warning(lanes: Lanes, path: ForwardPath | None = None) -> str | None:
    """A word for users who run a file in other arithmetic than its gates measured."""
    here = describe_path(lanes.config, "batched")
    for name in lanes.policy.candidates:
        result = stored(lanes.file.skill(name)).get(G2.name)
        gated = result.report.get("forward_path") if result else None
        for key in ("precision", "packed", "backend") if isinstance(gated, dict) else ():
            if gated and gated.get(key, here[key]) != here[key]:
                return f"{name} was gated with {key} {gated[key]}, and this is {here[key]}"
        if path and isinstance(gated, dict) and gated.get("name", path) != path:
            return f"{name} was gated on the {gated['name']} path, and this is the {path} path"
    return None
