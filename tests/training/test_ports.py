from dataclasses import replace

import jax
import numpy as np
import pytest

from cmfjax.errors import InputError
from cmfjax.training.strict import (
    Status,
    Transition,
    admit,
    advance,
    coordinates,
    pack_origins,
    parse_view,
    select,
)
from cmfjax.training.strict.words import from_words
from tools.examples.strict_roster import DOMAIN, HISTORY, OBJECTIVE, RERUN, ROWS, TASK, named

TOP, RNG, OTHER = 2**64 - 1, [2**40 + 5, 2, 3, 2**64 - 2], named("other")
ROSTER = admit(ROWS, OBJECTIVE, DOMAIN, TASK)
STRANGER = replace(RERUN, proposal=6)


def selected(cursor=0, published=None, candidates=(STRANGER, RERUN), **history):
    rows = [replace(ROWS[0], origin=replace(HISTORY, **history)), *ROWS[1:]]
    published = np.frombuffer(published or ROWS[cursor % 3].data, np.uint8)
    roster = admit(rows, OBJECTIVE, DOMAIN, TASK)
    return select(roster, coordinates(cursor, RNG), published, pack_origins(candidates))


def test_a_sound_selection_fills_all_17_ports():
    ports = selected()
    records = [(71,), (3, 64), (35,), (8, 4), (8,), (5, 28)]
    assert [port.shape for port in ports] == [(*r, 2) for r in records] + [(3, 21)] * 11
    record = from_words(ports.selection)
    assert record[:10] == [0, 3, 21, 0, 1, 21, 6, 2, 0, 3]
    assert ports.selection[10:14].tobytes() == ROWS[0].identity
    assert record[22:24] + record[54:56] == [1, Transition.PROPOSAL, 0, 2**40]
    assert record[66:] == [1, *RNG]
    assert [row[7] for row in from_words(ports.roster_rows)] == [1, TOP, TOP]
    for index, row in enumerate(ROWS):
        for port, column in zip(ports.columns, parse_view(row.data).columns, strict=True):
            np.testing.assert_array_equal(np.asarray(port)[index], column)


@pytest.mark.parametrize("cursor", [3, 2**32, TOP])
def test_a_cursor_beyond_the_roster_leaves_only_fill(cursor):
    ports = selected(cursor)
    assert from_words(ports.selection) == [1, 3, 21, *[0] * 63, TOP, 0, 0, 0, 0]
    assert not ports.roster_rows.any()
    fills = [0, -100, 0, -100, -100, -100, -1, np.arange(21), -1, 0, -2]
    assert all((np.asarray(c) == fill).all() for c, fill in zip(ports.columns, fills, strict=True))


@pytest.mark.parametrize("published", [ROWS[1].data, b"D" + ROWS[0].data[1:], ROWS[0].data[:-8]])
def test_another_published_view_is_status_2(published):
    ports = selected(0, published)
    record = from_words(ports.selection)
    assert (record[0], record[6], record[66:]) == (Status.VIEW_DIFFERS, 6, [TOP, *RNG])
    assert not ports.roster_rows.any() and not ports.kinds.any()


def rerun(**changes):
    return {"candidates": (STRANGER, replace(RERUN, **changes))}


MATCHED_DIGESTS = [n for n in vars(RERUN) if n.endswith(("logical", "state", "digest"))]
ZERO_INSTANCES = {n: bytes(32) for n in vars(RERUN) if n.endswith("instance")}


@pytest.mark.parametrize(
    "fault",
    [
        {"candidates": (RERUN, RERUN)},
        {"candidates": (RERUN, RERUN), "cursor": 1},
        {"candidates": (STRANGER, HISTORY)},
        {"successor_word": 6, "cursor": 1},
        {"predecessor_word": TOP - 1, "successor_word": 1},
        {"successor_instance": OTHER},
        {**ZERO_INSTANCES, "cursor": 1},
        rerun(predecessor_word=2),
        rerun(successor_word=2),
        rerun(successor_instance=OTHER),
        rerun(lineage_instance=OTHER),
        rerun(transition=Transition.DRAIN),
        *(rerun(**{name: 9}) for name in ("model_generation", "family_id", "proposal")),
        rerun(stream_serial=2**41),
        *(rerun(**{name: OTHER}) for name in MATCHED_DIGESTS),
    ],
)
def test_each_origin_rule(fault):
    ports = selected(**fault)
    assert ports.status == Status.ORIGIN_INVALID
    assert ports.roster_rows.any() and not ports.kinds.any()


def test_an_episode_of_another_lineage_is_not_admitted():
    with pytest.raises(InputError, match="row 0: its lineage_instance"):
        selected(predecessor_instance=OTHER, successor_instance=OTHER)


def test_an_epoch_may_carry_into_the_high_word():
    assert selected(predecessor_word=2**32 - 1, successor_word=2**32).status == Status.OK


def test_the_cursor_moves_inside_a_scan_and_only_its_own_episode_needs_a_match():
    def visit(at, _):
        return advance(at), select(ROSTER, at).status

    end, statuses = jax.lax.scan(visit, coordinates(0, RNG), length=4)
    assert statuses.tolist() == [3, 0, 0, 1]
    assert from_words(end) == [4, *RNG]
