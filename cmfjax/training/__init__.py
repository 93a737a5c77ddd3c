"""Guarded training for any JAX loop: canaries that judge an update, and a guard that undoes it."""

from cmfjax.training.anchors import Anchors, ModelAnchors
from cmfjax.training.canaries import Canary, Verdict
from cmfjax.training.checkpoint import restore_checkpoint, save_checkpoint
from cmfjax.training.guard import Bounds, Guard, GuardState, StepReport
from cmfjax.training.metrics import Availability, Reason
from cmfjax.training.selection import mixed_rows, shuffled_rows

__all__ = [
    "Anchors",
    "Availability",
    "Bounds",
    "Canary",
    "Guard",
    "GuardState",
    "ModelAnchors",
    "Reason",
    "StepReport",
    "Verdict",
    "mixed_rows",
    "restore_checkpoint",
    "save_checkpoint",
    "shuffled_rows",
]
