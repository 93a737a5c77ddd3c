"""The strict profile: xlog's training views, roster, objective and update, rule for rule.

It follows evaluator ABI 3. Every step is checked against the one before, and after a refusal
nothing changes, not even the cursor; `advance` skips the row. `update` refuses ports of another
roster with reason 5, and ports from other coordinates with reason 9, unless you give their
`generation`.

A row of `dlm-new/training-view/v2` is a 264-byte header and eleven little-endian columns. Seven are
in slot order, and `source_slots`, `logical_positions`, `kinds` and `parents` in node order. A text
of L tokens comes first. A masked copy follows in blocks, each of which sees the text before it and
runs its visible tokens first. Then come no branches or three, which see the shared context, and
padding.

`select` verifies and does not sample. Each 64-bit word is a uint32 pair, low first. Its status is 1
beyond the roster, 2 if `published` is not the cursor's row, and 3 for an episode with an invalid
history or without exactly one candidate. Results and refusals give xlog's 96 and 152 bytes with
`to_bytes()`.

Each term of the objective is a mean over its group's rows. With s the largest of 1 and the
evaluator's limits, the actor's coefficient is 1/s, the critic's 1/s², and the others 1. From
log-probabilities p, baselines b, returns R, costs C and weights w, xlog's four terms are:

- edit: -Σ log p, over the edits that solved the task;
- actor: -w Σ (R - b) log p;
- critic: Σ (b - R)², over components with more than one choice;
- cost: w (C / cost_cap) Σ log p, with no baseline, so centre your costs.

The five language terms are ours: the weighted negative log-likelihood at the masks, and its mean
over the text, each branch, an episode's answer and an anchor's. So are the attention pattern, the
choice of masks, and the digests and origin of built rows.

xlog's admission compares `kinds[i]` with `token_ids[i]`, and so rejects valid rows; we read
`token_ids[source_slots[i]]`. We also refuse values beyond int32, a protected position with no
label, and a candidate that is not finite. Losses and drift are float32, and the other canaries are
decided as in float64. The model declares its work as one number.
"""

from cmfjax.training.strict.attention import view_logits
from cmfjax.training.strict.domain import Domain, Manifest
from cmfjax.training.strict.guard import StrictGuard, StrictState
from cmfjax.training.strict.loss import Policy, Terms, critic_terms, objective_loss
from cmfjax.training.strict.objective import (
    CanarySpec,
    Group,
    GroupKind,
    Objective,
    Task,
    Truth,
    frozen_coefficients,
)
from cmfjax.training.strict.ports import Ports, Status, advance, coordinates, select
from cmfjax.training.strict.results import CanaryResult, Refusal, canary_results, refusal_of
from cmfjax.training.strict.roster import Roster, admit, pack_origins
from cmfjax.training.strict.rows import Basis, Origin, Row, TaskContent, Transition
from cmfjax.training.strict.supervised import build_roster
from cmfjax.training.strict.topology import build_view, validate_view, view_identity
from cmfjax.training.strict.views import View, parse_view

__all__ = [
    "Basis",
    "CanaryResult",
    "CanarySpec",
    "Domain",
    "Group",
    "GroupKind",
    "Manifest",
    "Objective",
    "Origin",
    "Policy",
    "Ports",
    "Refusal",
    "Roster",
    "Row",
    "Status",
    "StrictGuard",
    "StrictState",
    "Task",
    "TaskContent",
    "Terms",
    "Transition",
    "Truth",
    "View",
    "admit",
    "advance",
    "build_roster",
    "build_view",
    "canary_results",
    "coordinates",
    "critic_terms",
    "frozen_coefficients",
    "objective_loss",
    "pack_origins",
    "parse_view",
    "refusal_of",
    "select",
    "validate_view",
    "view_identity",
    "view_logits",
]
