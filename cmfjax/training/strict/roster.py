"""An admitted roster, resident on the device."""

import struct
from collections.abc import Sequence
from dataclasses import field, replace
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.errors import InputError
from cmfjax.training.strict import records
from cmfjax.training.strict.admission import admit_objective, admit_rows
from cmfjax.training.strict.domain import Domain, Manifest
from cmfjax.training.strict.fields import encode
from cmfjax.training.strict.objective import (
    EVALUATOR_ABI,
    GroupKind,
    Objective,
    Task,
    canary_identity,
    objective_identity,
)
from cmfjax.training.strict.rows import Origin, Row, admit_row
from cmfjax.training.strict.views import Columns, View
from cmfjax.training.strict.words import to_words
from cmfjax.training.thresholds import U64_MAX, Rule


@pytree
class Roster:
    identity: bytes = field(metadata=STATIC)
    """The objective's identity."""
    rules: tuple[Rule, ...] = field(metadata=STATIC)
    views: jax.Array
    """`[rows, bytes]`: each row as it was admitted."""
    columns: Columns[jax.Array]
    rows: jax.Array
    objective: jax.Array
    groups: jax.Array
    group_members: jax.Array
    memberships: jax.Array
    """`[rows, groups]`: the same as flags, so that a batch reads only its own."""
    canaries: jax.Array
    answers: jax.Array
    """The truth token of each of the task's queries."""
    protected: jax.Array
    witnessed: jax.Array
    domain: Domain | None = field(default=None, metadata=STATIC)
    canary_rows: tuple[int, ...] = field(default=(), metadata=STATIC)
    actor_rows: tuple[int, ...] = field(default=(), metadata=STATIC)
    """The members of the actor, critic and cost group."""
    edit_rows: tuple[int, ...] = field(default=(), metadata=STATIC)
    candidates: jax.Array | None = None
    """What `select` uses when it is given none."""

    def __len__(self) -> int:
        return len(self.views)

    def actor_member(self, ordinal: int, row: Row) -> int:
        """The place of a replayed episode in the actor group. It must be exactly that member."""
        index = self._member(self.actor_rows, ordinal, row)
        if index is None:
            raise InputError(f"the replay is not row {ordinal} of the frozen actor group")
        return index

    def edit_member(self, ordinal: int, row: Row) -> int | None:
        """Its place in the edit group, or None unless it is exactly that member."""
        return self._member(self.edit_rows, ordinal, row)

    def _member(self, members: tuple[int, ...], ordinal: int, row: Row) -> int | None:
        assert self.domain is not None
        view = admit_row(row, self.domain, check_columns=False)
        if ordinal not in members or np.asarray(self.views[ordinal]).tobytes() != row.data:
            return None
        same = np.array_equal(self.rows[ordinal], _row_record(ordinal, row, view))
        return members.index(ordinal) if same else None


def pack_origins(origins: Sequence[Origin]) -> jax.Array:
    """Fresh executions as the `candidates` of `select`."""
    packed = [records.ORIGIN.pack(origin.to_bytes()) for origin in origins]
    return jnp.asarray(np.array(packed, np.uint32).reshape(-1, records.ORIGIN.words, 2))


def _row_record(ordinal: int, row: Row, view: View) -> np.ndarray:
    origin = row.origin.to_bytes() if row.origin else bytes(8 * records.ORIGIN.words)
    identities = (view.identity, view.source_identity, row.content_identity)
    return records.ROSTER_ROW.pack(ordinal, row.basis, *view.geometry, U64_MAX, *identities, origin)


def _canary_records(objective: Objective, rows: Sequence[Row], task: Task) -> list[np.ndarray]:
    offsets = accumulate((len(canary.protected) for canary in objective.canaries), initial=0)
    return [
        records.CANARY.pack(
            encode(EVALUATOR_ABI, canary.kind, canary.row),
            struct.pack("<2d", canary.lower, canary.upper),
            encode(canary.memory_limit, canary.work_limit, *canary.obligations),
            encode(offset, len(canary.protected)),
            encode(rows[canary.row].identity, rows[canary.row].content_identity, task.identity),
            canary_identity(objective, canary, rows[canary.row], task),
        )
        for canary, offset in zip(objective.canaries, offsets, strict=False)
    ]


def admit(
    rows: Sequence[Row],
    objective: Objective,
    domain: Domain,
    task: Task,
    *,
    check_columns: bool = True,
) -> Roster:
    """Check every admission rule, then put the rows and the objective on the device.

    Args:
        check_columns: False leaves out the rules that xlog applies only when it imports rows:
            that their columns agree with one another, and that an anchor has an answer.
    """
    views = admit_rows(rows, domain, task, check_columns)
    admit_objective(objective, rows, views, domain, task)
    identity, groups = objective_identity(objective, rows, task), objective.groups
    members = [ordinal for group in groups for ordinal in group.rows]
    offsets = accumulate((len(group.rows) for group in groups), initial=0)
    protected = objective.canaries[1].protected
    summary = records.OBJECTIVE.pack(
        encode(EVALUATOR_ABI, identity, task.identity, len(rows), domain.window),
        encode(len(groups), len(members), len(objective.canaries), len(protected)),
        struct.pack("<2d", objective.evaluator_min, objective.evaluator_max),
        *np.array(objective.coefficients, np.float32).view(np.uint32).tolist(),
        encode(objective.cost_unit, objective.cost_cap, *objective.truth_tokens),
    )
    group_words = [
        (group.kind, group.denominator, offset, len(group.rows))
        for group, offset in zip(groups, offsets, strict=False)
    ]
    stacked = map(np.stack, zip(*(view.columns for view in views), strict=True))
    row_records = list(map(_row_record, range(len(rows)), rows, views))
    by_kind = {group.kind: tuple(map(int, group.rows)) for group in groups}
    hashable = tuple(Manifest(entry.identity, tuple(entry.caps)) for entry in domain.manifests)
    return Roster(
        identity=identity,
        rules=tuple(canary.rule for canary in objective.canaries),
        views=jnp.asarray(np.stack([np.frombuffer(row.data, np.uint8) for row in rows])),
        columns=Columns(*(jnp.asarray(c.astype(f"{c.dtype.kind}4")) for c in stacked)),
        rows=jnp.asarray(np.stack(row_records)),
        objective=jnp.asarray(summary),
        groups=jnp.asarray(to_words(group_words)),
        group_members=jnp.asarray(to_words(members)),
        memberships=jnp.asarray(np.stack([np.isin(range(len(rows)), g.rows) for g in groups], 1)),
        canaries=jnp.asarray(np.stack(_canary_records(objective, rows, task))),
        answers=jnp.asarray([objective.truth_tokens[truth] for truth in task.truths], jnp.int32),
        protected=jnp.asarray(np.isin(np.arange(domain.window), protected)),
        witnessed=jnp.asarray(all(any(encode(part)) for part in task.goal_witness)),
        domain=replace(domain, manifests=hashable),
        canary_rows=tuple(int(canary.row) for canary in objective.canaries),
        actor_rows=by_kind[GroupKind.ACTOR_CRITIC_COST],
        edit_rows=by_kind[GroupKind.EDIT],
    )
