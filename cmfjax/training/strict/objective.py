"""The frozen objective and its canaries: what they are, and their identities."""

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmfjax.training.canaries import Canary
from cmfjax.training.strict.fields import digest, require, require_digests, require_words
from cmfjax.training.strict.rows import Row, TaskContent
from cmfjax.training.thresholds import U64_MAX, Rule

EVALUATOR_ABI = 3
NO_OBLIGATIONS = (U64_MAX,) * 3


class GroupKind(enum.IntEnum):
    MASKED_LANGUAGE = 1
    AUTOREGRESSIVE_LANGUAGE = 2
    SEMANTIC = 3
    EDIT = 4
    EXECUTION = 5
    RETENTION_LANGUAGE = 6
    RETENTION_SYMBOLIC = 7
    ACTOR_CRITIC_COST = 8


class Truth(enum.IntEnum):
    NEITHER = 0
    TRUE = 1
    FALSE = 2
    BOTH = 3


@dataclass(frozen=True)
class Task:
    identity: bytes
    content: TaskContent
    truths: Sequence[Truth]
    """The answers to its three queries."""
    goal_witness: Sequence[bytes | int]
    """Four digests and two words. If any is zero, canaries 1 and 4 refuse every update."""

    def __post_init__(self) -> None:
        require_digests(self, "identity")
        known = all(truth in list(Truth) for truth in self.truths)
        require(len(self.truths) == 3 and known, "a task needs three Truth values")
        require(len(self.goal_witness) == 6, "a goal witness is four digests and two words")


@dataclass(frozen=True)
class Group:
    kind: GroupKind
    rows: Sequence[int]
    denominator: int

    def __post_init__(self) -> None:
        require(self.kind in list(GroupKind), f"unknown group kind {self.kind!r}")
        require_words(self, "rows", "denominator")


@dataclass(frozen=True)
class CanarySpec:
    kind: Canary
    row: int
    lower: float
    upper: float
    memory_limit: int = U64_MAX
    work_limit: int = U64_MAX
    obligations: Sequence[int] = NO_OBLIGATIONS
    """For canaries 1 and 4: the positions whose logits answer the task's three queries."""
    protected: Sequence[int] = ()
    """For canary 2: the positions whose labels may never be lost."""

    def __post_init__(self) -> None:
        require_words(self, "row", "memory_limit", "work_limit", "obligations", "protected")

    @property
    def rule(self) -> Rule:
        return Rule(self.lower, self.upper, self.memory_limit, self.work_limit)


@dataclass(frozen=True, kw_only=True)
class Objective:
    evaluator_min: float
    evaluator_max: float
    coefficients: Sequence[float]
    """Masked, autoregressive, semantic, edit, execution, retention, actor, critic and cost."""
    cost_unit: bytes
    cost_cap: int
    truth_tokens: Sequence[int]
    """The token of each `Truth`."""
    groups: Sequence[Group]
    canaries: Sequence[CanarySpec]

    def __post_init__(self) -> None:
        require_digests(self, "cost_unit")
        require_words(self, "cost_cap", "truth_tokens")


def frozen_coefficients(evaluator_min: float, evaluator_max: float) -> tuple[float, ...]:
    """The only coefficients admitted: 1, but for the actor and critic, which undo the scale."""
    scale = max(abs(evaluator_min), abs(evaluator_max), 1.0)
    return tuple(np.array([*[1] * 6, 1 / scale, 1 / (scale * scale), 1], np.float32).tolist())


def canary_identity(objective: Objective, canary: CanarySpec, row: Row, task: Task) -> bytes:
    return digest(
        b"xlog.semantic.training-canary.v3\0",
        EVALUATOR_ABI,
        canary.kind,
        canary.row,
        struct.pack("<2d", canary.lower, canary.upper),
        canary.memory_limit,
        canary.work_limit,
        *canary.obligations,
        len(canary.protected),
        *canary.protected,
        row.identity,
        row.content_identity,
        task.identity,
        *objective.truth_tokens,
    )


def objective_identity(objective: Objective, rows: Sequence[Row], task: Task) -> bytes:
    groups: list[bytes | int] = []
    for group in objective.groups:
        groups += [group.kind, group.denominator, len(group.rows)]
        for ordinal in group.rows:
            groups += [ordinal, rows[ordinal].identity, rows[ordinal].content_identity]
    return digest(
        b"xlog.semantic.training-objective.v3\0",
        EVALUATOR_ABI,
        task.identity,
        struct.pack("<2d", objective.evaluator_min, objective.evaluator_max),
        np.array(objective.coefficients, "<f4").tobytes(),
        objective.cost_unit,
        objective.cost_cap,
        *objective.truth_tokens,
        len(objective.groups),
        *groups,
        len(objective.canaries),
        *(canary_identity(objective, c, rows[c.row], task) for c in objective.canaries),
    )
