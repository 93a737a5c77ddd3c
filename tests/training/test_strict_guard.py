"""Each of the nine reasons from a fault planted in a whole strict update."""

import struct
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from cmfjax.errors import InputError
from cmfjax.training import Canary, Reason
from cmfjax.training.strict import (
    Row,
    StrictGuard,
    admit,
    build_view,
    canary_results,
    coordinates,
    refusal_of,
    select,
)
from cmfjax.training.strict.words import from_words, to_words
from tools.examples.strict_roster import DOMAIN, OBJECTIVE, ROWS, TASK

V, WORK, OPTIMIZER = 30, 2**40, optax.sgd(1.0, momentum=0.5)
# A table of logits by input token, which gets both anchors right.
FOLLOWS = {**{token: token + 1 for token in range(16, 22)}, 26: 3, 3: 4, 4: 3}
TABLE = np.eye(V, dtype=np.float32)[[FOLLOWS.get(token, 0) for token in range(V)]]
SMALL = np.float32(0.01) * TABLE


def lookup(table, tokens, positions, mask):
    return table[tokens]


def forgetting(*tokens, by=2):
    return np.where(np.isin(np.arange(V), tokens)[:, None], by * TABLE, 0).astype(np.float32)


@jax.jit
def step(guard, state, grads, generation, work):
    ports = select(guard.roster, state.coordinates)
    return guard.update(state, grads, 0.0, ports, generation=generation, work=work)


def attempt(grads=SMALL, cursor=1, generation=0, work=WORK, task=TASK, **limits):
    canaries = [replace(c, **limits) if c.kind == 3 else c for c in OBJECTIVE.canaries]
    roster = admit(ROWS, replace(OBJECTIVE, canaries=canaries), DOMAIN, task)
    guard = StrictGuard(OPTIMIZER, lookup, roster, WORK)
    before = guard.init(TABLE, coordinates(cursor, (5, 6, 7, 8)))
    return guard, before, *step(guard, before, grads, to_words(generation), to_words(work))


def test_an_accepted_update_publishes_and_counts_its_work():
    _, _, state, verdict = attempt()
    assert verdict.reason == Reason.NONE
    assert verdict.findings.availability.tolist() == [2] * 5
    np.testing.assert_array_equal(state.params, TABLE - SMALL)
    assert (from_words(state.generation), from_words(state.coordinates)) == (1, [2, 5, 6, 7, 8])
    receipts, canaries = (32 + 464) * 4, 5 + 72 * V + 2 * V * 5 + (8 * V + 2) * 14
    assert from_words(verdict.work) == WORK + receipts + canaries


@pytest.mark.parametrize(
    ("fault", "reason", "canary", "words"),
    [
        ({"grads": forgetting(16, by=np.nan)}, 1, 3, "logits at row 1, position 0 held NaN"),
        ({"grads": forgetting(29, by=np.nan)}, 1, 0, "the parameters or the optimiser state"),
        ({"grads": forgetting(17, 18)}, 2, 2, "row 1, position 1 lost token 18"),
        ({"grads": forgetting(16, by=-9)}, 2, 3, "drifted"),
        ({"grads": forgetting(3)}, 2, 1, "row 2, position 2 lost token 4"),
        ({"memory_limit": 1000}, 3, 3, "bytes, and the limit is 1000"),
        ({"work_limit": WORK}, 4, 3, "units of work"),
        ({"cursor": 3}, 5, 1, "the selection failed"),
        ({"work": 0, "generation": 1}, 5, 1, "work is missing"),
        ({"grads": forgetting(21, 20)}, 6, 2, "position 5 lost token 22"),
        (
            {"task": replace(TASK, goal_witness=(*TASK.goal_witness[:5], 0))},
            7,
            1,
            "no goal witness",
        ),
        ({"work": WORK + 1}, 8, 1, "more work than it declared"),
        ({"generation": 2**32}, 9, 1, "current generation"),
    ],
)
def test_a_planted_fault_is_refused_and_nothing_moves(fault, reason, canary, words):
    guard, before, after, verdict = attempt(**fault)
    assert (verdict.reason, verdict.canary) == (Reason(reason), Canary(canary))
    assert words in guard.explain(verdict)
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        assert old.tobytes() == new.tobytes()


def test_results_and_the_refusal_have_the_bytes_of_xlogs_records():
    guard, before, _, verdict = attempt(forgetting(17, 18, 19))
    identities = [record[24:].tobytes() for record in guard.roster.canaries]
    memory, work = from_words(verdict.memory), from_words(verdict.work)
    share = max(memory / 2**36, work / 2**50)
    measured = [0.0, -3 / 5, float(verdict.drift), -0.0, share]
    wanted = [
        struct.pack("<5Qd2Q", 1, kind, row, 2, reason, value, memory, work) + identity
        for kind, row, reason, value, identity in zip(
            range(1, 6), [2, 1, 1, 2, 0], [0, 2, 0, 0, 0], measured, identities, strict=True
        )
    ]
    assert [result.to_bytes() for result in canary_results(guard.roster, verdict)] == wanted
    assert len(wanted[0]) == 96

    selection, most = select(guard.roster, before.coordinates).selection, 2**64 - 1
    words = struct.pack("<4Q3d4Q", 1, 2, 2, 1, -3 / 5, -0.2, 1.0, memory, most, work, most)
    refusal = refusal_of(guard.roster, verdict, selection)
    assert refusal.to_bytes() == words + identities[1] + ROWS[1].identity
    assert refusal_of(guard.roster, attempt()[3], selection).to_bytes() == b"\1" + bytes(151)
    unseen = refusal_of(guard.roster, attempt(forgetting(29, by=np.nan))[3], selection)
    assert (unseen.reason, unseen.canary, unseen.selection_identity) == (1, 0, ROWS[1].identity)


@jax.jit
def update_with(guard, state, ports):
    return guard.update(state, SMALL, 0.0, ports)


def test_ports_of_another_roster_are_refused():
    guard, before, *_ = attempt()
    masked_otherwise = Row.of(build_view(DOMAIN, list(range(16, 23)), 2, masked=[6]), DOMAIN)
    others = [
        admit(ROWS, replace(OBJECTIVE, cost_cap=99), DOMAIN, TASK),
        admit([ROWS[0], masked_otherwise, ROWS[2]], OBJECTIVE, DOMAIN, TASK),
    ]
    assert others[1].identity == guard.roster.identity
    for other in others:
        after, verdict = update_with(guard, before, select(other, before.coordinates))
        assert verdict.reason == Reason.INCOMPLETE_OPERANDS
        assert "another roster's" in guard.explain(verdict)
        np.testing.assert_array_equal(after.params, TABLE)
    ports = select(guard.roster, before.coordinates)
    with pytest.raises(InputError, match=r"the ports are \(2, 21\)"):
        guard.update(before, SMALL, 0.0, ports._replace(kinds=ports.kinds[:2]))


def test_ports_of_an_earlier_generation_are_refused_unasked():
    guard, before, *_ = attempt()
    ports = select(guard.roster, before.coordinates)
    after, fresh = update_with(guard, before, ports)
    assert fresh.reason == Reason.NONE
    assert update_with(guard, after, ports)[1].reason == Reason.GENERATION_MISMATCH
