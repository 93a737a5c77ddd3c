"""Selection and gather: verifying the cursor's row on the device, and publishing the roster."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from cmfjax._numeric.shapes import expect_shape
from cmfjax.training.metrics import first_reason
from cmfjax.training.strict import words
from cmfjax.training.strict.fields import require
from cmfjax.training.strict.records import GROUP, ORIGIN, ROSTER_ROW, ROW_METADATA, SELECTION
from cmfjax.training.strict.roster import Roster
from cmfjax.training.strict.rows import Basis
from cmfjax.training.strict.views import IGNORED, NO_NODE, Columns
from cmfjax.training.thresholds import U64_MAX

_MATCHED = (
    "transition lineage_instance model_generation stream_serial family_id proposal"
    " predecessor_logical predecessor_state successor_logical successor_state"
    " model_geometry_digest model_numerical_digest"
)


class Status(enum.IntEnum):
    OK = 0
    CURSOR_BEYOND_ROSTER = 1
    VIEW_DIFFERS = 2
    ORIGIN_INVALID = 3


class Ports(NamedTuple):
    """xlog's 17 ports, in order: six records of words, then eleven columns `[rows, window]`."""

    selection: jax.Array
    roster_rows: jax.Array
    objective: jax.Array
    objective_groups: jax.Array
    objective_group_members: jax.Array
    canaries: jax.Array
    token_ids: jax.Array
    mask_labels: jax.Array
    mask_weights: jax.Array
    ar_labels: jax.Array
    retention_labels: jax.Array
    branch_labels: jax.Array
    branch_ids: jax.Array
    source_slots: jax.Array
    logical_positions: jax.Array
    kinds: jax.Array
    parents: jax.Array

    @property
    def status(self) -> jax.Array:
        return SELECTION.small(self.selection, "status")

    @property
    def columns(self) -> Columns[jax.Array]:
        return Columns(*self[6:])


def coordinates(cursor: int = 0, rng: Sequence[int] = (0, 0, 0, 0)) -> jax.Array:
    """The cursor and four random words as one device array, `[5, 2]`."""
    fitting = len(rng) == 4 and all(0 <= word <= U64_MAX for word in (cursor, *rng))
    require(fitting, "coordinates are a cursor and four random words, each from 0 to 2^64 - 1")
    return jnp.asarray(words.to_words([cursor, *rng]))


def advance(coordinates: jax.Array, by: jax.Array | int = 1) -> jax.Array:
    """Move the cursor on. It does not wrap at the end of the roster."""
    return coordinates.at[0].set(words.add(coordinates[0], words.widen(by))[0])


def _equals(record: jax.Array, name: str, value: int) -> jax.Array:
    return (ORIGIN.get(record, name) == words.widen(value)).all()


def _instances(origin: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether it is a sound execution within one instance, and whether that is its lineage."""
    lineage, before, after = (
        ORIGIN.get(origin, f"{name}_instance") for name in ("lineage", "predecessor", "successor")
    )
    sound = _equals(origin, "present", 1) & lineage.any() & (before == after).all()
    return sound, (before == lineage).all()


def _is_history(origin: jax.Array) -> jax.Array:
    sound, original = _instances(origin)
    # The epoch is the word without its low bit, which flips.
    following, overflowed = words.add(ORIGIN.get(origin, "predecessor_word"), words.widen(2))
    follows = (ORIGIN.get(origin, "successor_word") == following ^ words.widen(1)).all()
    return sound & original & follows & ~overflowed


def _is_fresh(origin: jax.Array) -> jax.Array:
    sound, original = _instances(origin)
    first_step = _equals(origin, "predecessor_word", 0) & _equals(origin, "successor_word", 3)
    return sound & ~original & first_step


def _check_origin(
    row: jax.Array, candidates: jax.Array, at_cursor: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The row with its origin_candidate filled in, and whether its origin is in order."""
    origin = ROSTER_ROW.get(row, "origin")
    episode = ROSTER_ROW.small(row, "basis") == Basis.EPISODE
    same = ORIGIN.take(candidates, _MATCHED) == ORIGIN.take(origin, _MATCHED)[None]
    matches = same.all((1, 2)) & jax.vmap(_is_fresh)(candidates) & episode & _is_history(origin)
    unique, index = matches.sum() == 1, (matches * jnp.arange(len(candidates))).sum()
    vouched = _is_history(origin) & (unique | ~matches.any() & ~at_cursor)
    found = jnp.where(unique, words.widen(index), ~jnp.uint32(0))
    valid = jnp.where(episode, vouched, _equals(origin, "present", 0))
    return ROSTER_ROW.set(row, "origin_candidate", found), valid


def _gather(columns: Columns[jax.Array], selected: jax.Array) -> list[jax.Array]:
    own_index = jnp.arange(columns.kinds.shape[1], dtype=jnp.int32)[None]
    fills = Columns[Any](0, IGNORED, 0, IGNORED, IGNORED, IGNORED, -1, own_index, -1, 0, NO_NODE)
    return [jnp.where(selected, column, fill) for column, fill in zip(columns, fills, strict=True)]


def _part(roster: Roster, rows: jax.Array | None) -> tuple[jax.Array, jax.Array, Columns]:
    """The groups, their members and the columns of a roster that had only `rows`."""
    if rows is None:
        return roster.groups, roster.group_members, roster.columns
    inside = roster.memberships[rows].T
    counts, offsets = inside.sum(1, dtype=jnp.int32), len(rows) * jnp.arange(len(inside))
    kinds = GROUP.small(roster.groups, "kind")
    groups = jnp.stack([kinds, jnp.maximum(counts, 1), offsets.astype(jnp.int32), counts], 1)
    members = jnp.argsort(~inside, axis=1, stable=True).reshape(-1)
    return words.widen(groups), words.widen(members), Columns(*(c[rows] for c in roster.columns))


@jax.jit
def select(
    roster: Roster,
    coordinates: jax.Array,
    published: jax.Array | None = None,
    candidates: jax.Array | None = None,
    *,
    rows: jax.Array | None = None,
) -> Ports:
    """Verify the cursor's row and gather `rows`. Unless the status is 0, columns hold fill.

    Args:
        published: uint8 bytes that must equal the cursor's row. None skips that test.
        candidates: From `pack_origins`. An episode at the cursor must match exactly one.
            A roster from `build_roster` brings its own.
        rows: Ordinals `[n]`, for a batch whose cost does not follow the roster's size. Each group
            is then its members among them. By default every row, as in xlog.
    """
    chex.assert_shape(coordinates, (5, 2))
    count, window = roster.columns.kinds.shape
    inside = words.less(coordinates[0], words.widen(count))
    cursor = jnp.where(inside, coordinates[0, 0], 0).astype(jnp.int32)
    same = ROSTER_ROW.small(roster.rows[cursor], "ordinal") == cursor
    if published is not None:
        same &= jnp.array_equal(published, roster.views[cursor])
    if candidates is None:
        candidates = roster.candidates
    if candidates is None:
        candidates = jnp.zeros((0, ORIGIN.words, 2), jnp.uint32)
    ordinals = jnp.arange(count) if rows is None else rows
    expect_shape("rows", ordinals, (None,), meaning="the ordinals of one batch")
    inside &= ((ordinals >= 0) & (ordinals < count)).all()
    checked = jnp.append(ordinals, cursor)
    found, valid = jax.vmap(_check_origin, (0, None, 0))(
        roster.rows[checked], candidates, checked == cursor
    )
    groups, members, columns = _part(roster, rows)
    status = first_reason(
        (~inside, Status.CURSOR_BEYOND_ROSTER),
        (~same, Status.VIEW_DIFFERS),
        (~valid.all(), Status.ORIGIN_INVALID),
    )
    listed = inside & same
    selection = [
        words.widen(jnp.array([status, count, window])),
        jnp.where(inside, ROSTER_ROW.take(found[-1], ROW_METADATA), 0),
        jnp.where(listed, ROSTER_ROW.take(found[-1], "origin_candidate"), ~jnp.uint32(0)),
        jnp.where(inside, coordinates[1:], 0),
    ]
    return Ports(
        jnp.concatenate(selection),
        jnp.where(listed, found[:-1], 0),
        *(roster.objective, groups, members, roster.canaries),
        *_gather(columns, status == Status.OK),
    )


def were_gathered_from(ports: Ports, roster: Roster) -> jax.Array:
    """Whether a selection succeeded, and on this roster. The identity alone covers no masks."""
    shapes = len(ports.kinds), ports.objective_group_members.shape
    is_whole = shapes == (len(roster), roster.group_members.shape)
    ordinals = None if is_whole else ROSTER_ROW.small(ports.roster_rows, "ordinal")
    groups, members, columns = _part(roster, ordinals)
    own = (roster.objective, groups, members, roster.canaries, *columns)
    # Compared as bits, since columns that were admitted unchecked may hold NaN.
    same = [
        jnp.array_equal(given.view(jnp.uint32), held.view(jnp.uint32))
        for given, held in zip(ports[2:], own, strict=True)
    ]
    return (ports.status == Status.OK) & jnp.stack(same).all()


def were_selected_at(ports: Ports, coordinates: jax.Array) -> jax.Array:
    return (SELECTION.take(ports.selection, "ordinal training_rng") == coordinates).all()
