"""Release gates. Each returns a JSON report, tied by a fingerprint to what it measured."""

from cmfjax.gates.activation import GateError, skill_gate
from cmfjax.gates.audit import audit
from cmfjax.gates.compare import logits_compare
from cmfjax.gates.dumps import dump_logits
from cmfjax.gates.genome import genome_verify
from cmfjax.gates.quality import quality_eval
from cmfjax.gates.regate import regate
from cmfjax.gates.route_eval import route_eval
from cmfjax.gates.versions import rollback

__all__ = [
    "GateError",
    "audit",
    "dump_logits",
    "genome_verify",
    "logits_compare",
    "quality_eval",
    "regate",
    "rollback",
    "route_eval",
    "skill_gate",
]
