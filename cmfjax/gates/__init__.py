"""Release gates. Each returns a JSON report, tied by a fingerprint to what it measured."""

from cmfjax.gates.audit import audit
from cmfjax.gates.checks.compare import logits_compare
from cmfjax.gates.checks.genome import genome_verify
from cmfjax.gates.checks.quality import quality_eval
from cmfjax.gates.checks.route_eval import route_eval
from cmfjax.gates.dumps import dump_logits
from cmfjax.gates.lifecycle.activation import GateError, skill_gate
from cmfjax.gates.lifecycle.regate import regate
from cmfjax.gates.lifecycle.versions import rollback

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
