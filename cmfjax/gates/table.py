"""Every gate. A new one is a `Gate`, an entry here, and its name in the kinds that need it."""

from cmfjax.cmf.kinds import kind_of
from cmfjax.files import Json
from cmfjax.gates.checks.genome import SameBytes
from cmfjax.gates.checks.identity import SameLogits
from cmfjax.gates.checks.quality import Quality
from cmfjax.gates.checks.route_eval import FalseAccepts, Recall
from cmfjax.gates.gate import Gate, Result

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
