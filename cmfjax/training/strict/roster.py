"""An admitted roster, resident on the device."""

import struct
from collections.abc import Sequence
from dataclasses import field
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.pytrees import STATIC, pytree
from cmfjax.training.strict import records
from cmfjax.training.strict.admission import admit_objective, admit_rows
from cmfjax.training.strict.domain import Domain
from cmfjax.training.strict.fields import encode
from cmfjax.training.strict.objective import (
    EVALUATOR_ABI,
    Objective,
    Task,
    canary_identity,
    objective_identity,
)
from cmfjax.training.strict.rows import Origin, Row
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
    canaries: jax.Array
    answers: jax.Array
    """The truth token of each of the task's queries."""
    protected: jax.Array
    witnessed: jax.Array

    def __len__(self) -> int:
        return len(self.views)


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


def admit(rows: Sequence[Row], objective: Objective, domain: Domain, task: Task) -> Roster:
    """Check every admission rule, then put the rows and the objective on the device."""
    views = admit_rows(rows, domain, task)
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
    return Roster(
        identity=identity,
        rules=tuple(canary.rule for canary in objective.canaries),
        views=jnp.asarray(np.stack([np.frombuffer(row.data, np.uint8) for row in rows])),
        columns=Columns(*(jnp.asarray(c.astype(f"{c.dtype.kind}4")) for c in stacked)),
        rows=jnp.asarray(np.stack(row_records)),
        objective=jnp.asarray(summary),
        groups=jnp.asarray(to_words(group_words)),
        group_members=jnp.asarray(to_words(members)),
        canaries=jnp.asarray(np.stack(_canary_records(objective, rows, task))),
        answers=jnp.asarray([objective.truth_tokens[truth] for truth in task.truths], jnp.int32),
        protected=jnp.asarray(np.isin(np.arange(domain.window), protected)),
        witnessed=jnp.asarray(all(any(encode(part)) for part in task.goal_witness)),
    )
