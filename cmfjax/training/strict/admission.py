"""The rules that a roster and its objective must meet before anything reaches the device."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from cmfjax.errors import FormatError, InputError
from cmfjax.training.canaries import Canary
from cmfjax.training.strict.domain import Domain
from cmfjax.training.strict.fields import NO_DIGEST, require
from cmfjax.training.strict.objective import (
    NO_OBLIGATIONS,
    CanarySpec,
    Group,
    GroupKind,
    Objective,
    Task,
    frozen_coefficients,
)
from cmfjax.training.strict.rows import Basis, Row, Transition, admit_row
from cmfjax.training.strict.views import View

_ANCHOR_GROUPS = {
    GroupKind.RETENTION_LANGUAGE: Basis.LANGUAGE_ANCHOR,
    GroupKind.RETENTION_SYMBOLIC: Basis.SYMBOLIC_ANCHOR,
}


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except (FormatError, InputError) as error:
        raise type(error)(f"{subject}: {error}") from None


def _increasing(values: Sequence[int]) -> bool:
    return all(a < b for a, b in pairwise(values))


def admit_rows(rows: Sequence[Row], domain: Domain, task: Task, check_columns: bool) -> list[View]:
    require(rows, "a roster needs at least one row")
    episodes, limit = sum(row.basis == Basis.EPISODE for row in rows), domain.record_limit
    for name, count in (("episodes", episodes), ("anchors", len(rows) - episodes)):
        require(count <= limit, f"the roster has {count} {name}, and the manifests allow {limit}")
    views, first_with = [], dict[bytes, int]()
    for ordinal, row in enumerate(rows):
        with _about(f"row {ordinal}"):
            first = first_with.setdefault(row.content_identity, ordinal)
            require(first == ordinal, f"it repeats the content of row {first}")
            views.append(admit_row(row, domain, check_columns))
            require(row.task_content in (None, task.content), "its task_content is not the task's")
    return views


def _check_scalars(objective: Objective, task: Task) -> None:
    low, high = objective.evaluator_min, objective.evaluator_max
    require(math.isfinite(low) and math.isfinite(high), "the evaluator's range must be finite")
    require(low <= high, "evaluator_min is above evaluator_max")
    given, law = np.array(objective.coefficients, np.float32), frozen_coefficients(low, high)
    require((np.isfinite(given) & (given > 0)).all(), "coefficients must be finite and above 0")
    require(tuple(given.tolist()) == law, f"the coefficients must follow the frozen law: {law}")
    require(objective.cost_unit != NO_DIGEST, "cost_unit is zero")
    require(objective.cost_cap, "cost_cap is 0")
    require(task.identity != NO_DIGEST, "the task's identity is zero")
    tokens = objective.truth_tokens
    require(len(tokens) == len(set(tokens)) == 4, "truth_tokens must be four different tokens")
    require(max(tokens) < 2**31, "truth_tokens must be below 2^31")


def _check_group(group: Group, rows: Sequence[Row], limit: int) -> None:
    require(len(group.rows), "it has no rows")
    require(group.denominator <= limit, f"its denominator is above the record limit, {limit}")
    require(group.denominator == len(group.rows), "its denominator must be its number of rows")
    require(_increasing(group.rows), "its rows must be strictly increasing")
    basis = _ANCHOR_GROUPS.get(group.kind, Basis.EPISODE)
    for ordinal in group.rows:
        require(ordinal < len(rows), f"the roster has no row {ordinal}")
        require(rows[ordinal].basis == basis, f"row {ordinal} must have the basis {basis.name}")
        origin = rows[ordinal].origin
        if group.kind == GroupKind.ACTOR_CRITIC_COST and origin:
            require(origin.transition == Transition.PROPOSAL, f"row {ordinal} is not a proposal")


def _check_obligations(canary: CanarySpec, row: Row, view: View, answers: list[int]) -> None:
    positions = canary.obligations
    require(row.basis == Basis.SYMBOLIC_ANCHOR, "its row must be a symbolic anchor")
    require(len(positions) == 3 and _increasing(positions), "it needs three increasing obligations")
    for position, answer in zip(positions, answers, strict=True):
        require(position < view.window, f"obligation {position} is beyond the window")
        require(position + 1 >= view.answer_start, f"obligation {position} is before the answer")
        require(position + 1 < view.source_length, f"obligation {position} is after the answer")
        follows = view.columns.token_ids[position + 1]
        require(follows == answer, f"obligation {position} is not followed by truth token {answer}")


def _check_canary(canary: CanarySpec, row: Row, view: View, answers: list[int]) -> None:
    bounds = (canary.lower, canary.upper)
    require(all(map(math.isfinite, bounds)), "its bounds must be finite")
    require(canary.lower <= canary.upper, "its lower bound is above its upper bound")
    require(canary.memory_limit, "its memory_limit is 0")
    require(canary.work_limit, "its work_limit is 0")
    if canary.kind == Canary.GOAL_CHAIN:
        require(struct.pack("<2d", *bounds) == bytes(16), "both its bounds must be +0.0")
    if canary.kind in (Canary.SYMBOLIC_UTILITY, Canary.GOAL_CHAIN):
        _check_obligations(canary, row, view, answers)
    else:
        require(tuple(canary.obligations) == NO_OBLIGATIONS, "it cannot have obligations")
    if canary.kind != Canary.RETAINED_BEHAVIOR:
        require(not len(canary.protected), "it cannot protect positions")
    require(_increasing(canary.protected), "its protected positions must be strictly increasing")
    for position in canary.protected:
        require(position < view.window, f"protected position {position} is beyond the window")
        labelled = view.columns.retention_labels[position] >= 0
        require(labelled, f"protected position {position} has no retention label")


def admit_objective(
    objective: Objective, rows: Sequence[Row], views: Sequence[View], domain: Domain, task: Task
) -> None:
    require(len(objective.groups) == 8, "the objective needs eight groups")
    require(len(objective.canaries) == 5, "the objective needs five canaries")
    _check_scalars(objective, task)
    require(len({g.kind for g in objective.groups}) == 8, "the objective repeats a group's kind")
    for group in objective.groups:
        with _about(f"group {GroupKind(group.kind).name}"):
            _check_group(group, rows, domain.record_limit)
    unused = set(range(len(rows))).difference(*(group.rows for group in objective.groups))
    require(not unused, f"rows {sorted(unused)} are in no group")
    in_order = [canary.kind for canary in objective.canaries] == list(Canary)[1:]
    require(in_order, "the canaries must be of kinds 1 to 5, in that order")
    answers = [objective.truth_tokens[truth] for truth in task.truths]
    for canary in objective.canaries:
        with _about(f"canary {Canary(canary.kind).name}"):
            require(canary.row < len(rows), f"its row, {canary.row}, is not in the roster")
            _check_canary(canary, rows[canary.row], views[canary.row], answers)
