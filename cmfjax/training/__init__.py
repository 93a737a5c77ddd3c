"""Guarded training for any JAX loop: canaries that judge an update, and a guard that undoes it."""

from cmfjax.training.canaries import Anchors, Bounds, Canary, Reason
from cmfjax.training.checkpoint import restore_checkpoint, save_checkpoint
from cmfjax.training.guard import Guard, GuardState, StepReport

__all__ = [
    "Anchors",
    "Bounds",
    "Canary",
    "Guard",
    "GuardState",
    "Reason",
    "StepReport",
    "restore_checkpoint",
    "save_checkpoint",
]
