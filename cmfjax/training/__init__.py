"""Guarded training for any JAX loop: canaries that judge an update, and a guard that undoes it.

Every step must be finite; an infinity that was there before may stay. One that is not is dropped
and nothing else changes, so loss scaling works, until `patience` (100) in a row halt the guard.
Under `Bounds.spike`, a step is dropped if its gradient's norm exceeds the recent peak by that
ratio. The peak decays by 1% a step, and a refusal multiplies it by `peak_growth`.

Five canaries run at each check:

- Symbolic utility: the share of `probes` answered may fall by `utility` (0.05) from the start.
- Retention: the share of `labels` predicted may fall by `retention` (0.2) from the start, since
  slow forgetting passes any bound between steps. No `protected` label may be lost.
- Drift: no log-probability may move by over `drift` (15 nats) from the last accepted state.
- Goals: no answer in `goals` may be lost.
- Resources: `memory` and `work` bound one check. They are counted from shapes, so they cannot
  prevent running out of memory.

A label is the index of the logit that should be highest at its position, and negative ones are
skipped. Run the model with dropout off, and before any masking of the vocabulary. For a model that
is no classifier, give `measurements`, whose baseline is the `start`, the last `accepted` state or
the `best`.

A failure halves later updates, and a passed check restores them by √2. One at `min_scale` (1/16)
halts the guard. `state.step` always advances, so a batch drawn from it is not retried. Among
failures, the smallest `Reason` wins, and then the smallest `Canary`.

A `GuardWarning` comes when it halts, after 16 steps in a row that are not finite, and when refusals
reach 16, 32 and so on while over 1% of the steps. That takes a host callback, so pass `warn=False`
for `jax.export` or JAX's disk cache, and watch `guard/halted` in `report.metrics()`.

Pass mutable state as `model_state`, and an optimiser's extra arguments by keyword. Under
`MultiSteps`, make `check_every` a multiple of its period. When targets move, `refresh` takes every
baseline anew. `optax.tree_utils` work through the guard, and what they set survives a rollback.
"""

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
