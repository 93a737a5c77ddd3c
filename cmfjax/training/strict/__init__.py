"""The strict profile: xlog's training views, roster, objective and update, rule for rule."""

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
