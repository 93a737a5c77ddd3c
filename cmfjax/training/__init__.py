"""Guarded training for any JAX loop: canaries that judge an update, and a guard that undoes it."""

from cmfjax.training.alarms import GuardWarning
from cmfjax.training.anchors import Anchors, ModelAnchors
from cmfjax.training.bounds import Bounds
from cmfjax.training.canaries import Canary, Verdict
from cmfjax.training.checkpoint import restore_checkpoint, save_checkpoint
from cmfjax.training.guard import Guard
from cmfjax.training.measurements import Measurement, held_out_loss, output_distance
from cmfjax.training.metrics import Availability, Reason
from cmfjax.training.selection import mixed_rows, shuffled_rows
from cmfjax.training.state import GuardState, StepReport
from cmfjax.training.transformation import Guarded, guarded

__all__ = [
    "Anchors",
    "Availability",
    "Bounds",
    "Canary",
    "Guard",
    "GuardState",
    "GuardWarning",
    "Guarded",
    "Measurement",
    "ModelAnchors",
    "Reason",
    "StepReport",
    "Verdict",
    "guarded",
    "held_out_loss",
    "mixed_rows",
    "output_distance",
    "restore_checkpoint",
    "save_checkpoint",
    "shuffled_rows",
]
