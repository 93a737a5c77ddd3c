import hashlib
import struct
from dataclasses import replace

import numpy as np
import pytest

from cmfjax.errors import CmfjaxError, InputError
from cmfjax.training.strict import (
    Basis,
    Manifest,
    Row,
    Transition,
    admit,
    build_roster,
    build_view,
    coordinates,
    frozen_coefficients,
    parse_view,
    select,
)
from tools.examples.strict_roster import BRANCHES, DOMAIN, HISTORY, OBJECTIVE, ROWS, TASK, named

ZERO, OTHER, INF = bytes(32), named("other"), float("inf")
[MANIFEST] = DOMAIN.manifests


def changed(items, index, **changes):
    return [replace(item, **changes) if i == index else item for i, item in enumerate(items)]


def row(index, **changes):
    return {"rows": changed(ROWS, index, **changes)}


def objective(**changes):
    return {"objective": replace(OBJECTIVE, **changes)}


def group(kind, **changes):
    return objective(groups=changed(OBJECTIVE.groups, kind - 1, **changes))


def canary(number, **changes):
    return objective(canaries=changed(OBJECTIVE.canaries, number - 1, **changes))


def anchor(token, domain=DOMAIN, answer_start=1, **changes):
    return Row.of(replace(build_view(domain, [token, 9], answer_start), **changes), DOMAIN)


def with_rows(*more):
    return {"rows": [*ROWS, *more]}


def episodes(count):
    return [replace(ROWS[0], content_identity=named(str(i))) for i in range(count)]


DOMAIN_RULES = {
    "no manifest": lambda: replace(DOMAIN, manifests=[]),
    "identity is zero": lambda: Manifest(ZERO, (1, 1, 1, 1)),
    "four caps above 0": lambda: Manifest(OTHER, (1, 0, 1, 1)),
    "strictly increasing": lambda: replace(DOMAIN, manifests=[MANIFEST] * 2),
    "window is 0": lambda: replace(DOMAIN, window=0),
    "block_size is 0": lambda: replace(DOMAIN, block_size=0),
    "batch_size is 0": lambda: replace(DOMAIN, batch_size=0),
    "mask_permille must": lambda: replace(DOMAIN, mask_permille=0),
    "from 1 to 1000": lambda: replace(DOMAIN, mask_permille=1001),
    "mask_policy is zero": lambda: replace(DOMAIN, mask_policy=ZERO),
    "no leading 0": lambda: replace(DOMAIN, training_seed="07"),
    "string of digits": lambda: replace(DOMAIN, training_seed="٧"),
    "must be 32 bytes": lambda: replace(DOMAIN, mask_policy=b"short"),
    "pad_id takes integers": lambda: replace(DOMAIN, pad_id=-1),
}
ROSTER_RULES = {
    "at least one row": {"rows": []},
    "has 5 episodes": with_rows(*episodes(4)),
    "has 5 anchors": with_rows(*map(anchor, (5, 6, 7))),
    "row 3: it repeats the content of row 1": with_rows(ROWS[1]),
    "has a window of 4": with_rows(anchor(5, replace(DOMAIN, window=4))),
    "another block_size": with_rows(anchor(5, replace(DOMAIN, block_size=3))),
    "no room for two copies of its 11": with_rows(anchor(5, source_length=11)),
    "source identity is zero": with_rows(anchor(5, source_identity=ZERO)),
    "an anchor needs an answer": with_rows(anchor(5, answer_start=2)),
    "mask_policy is not": row(0, mask_policy=OTHER),
    "training_seed is not": row(0, training_seed="8"),
    "data_manifest is not": row(0, data_manifest=OTHER),
    "episode needs an origin": row(0, origin=None),
    "anchor cannot have an origin": row(1, origin=HISTORY),
    "needs task_content": row(2, task_content=None),
    "only a symbolic anchor has": row(1, task_content=TASK.content),
    "is not the task's": row(2, task_content=replace(TASK.content, result=OTHER)),
    "not the one in its bytes": row(0, identity=OTHER),
    "do not hash": row(0, bytes_identity=OTHER),
    "content_identity is zero": row(0, content_identity=ZERO),
    "eight groups": objective(groups=OBJECTIVE.groups[1:]),
    "five canaries": objective(canaries=OBJECTIVE.canaries[1:]),
    "range must be finite": objective(evaluator_max=INF),
    "above evaluator_max": objective(evaluator_min=4.0),
    "finite and above 0": objective(coefficients=[0.0] * 9),
    "frozen law": objective(coefficients=[1.0] * 9),
    "cost_unit is zero": objective(cost_unit=ZERO),
    "cost_cap is 0": objective(cost_cap=0),
    "task's identity is zero": {"task": replace(TASK, identity=ZERO)},
    "four different tokens": objective(truth_tokens=(2, 3, 4, 4)),
    "truth_tokens must be below": objective(truth_tokens=(2**31, 3, 4, 5)),
    "repeats a group's kind": objective(groups=[OBJECTIVE.groups[0]] * 8),
    "it has no rows": group(1, rows=[]),
    "above the record limit": group(1, denominator=5),
    "must be its number of rows": group(1, denominator=2),
    "rows must be strictly increasing": group(1, rows=[0, 0], denominator=2),
    "has no row 3": group(1, rows=[3]),
    "basis EPISODE": group(3, rows=[1]),
    "basis LANGUAGE_ANCHOR": group(6, rows=[2]),
    "basis SYMBOLIC_ANCHOR": group(7, rows=[1]),
    "not a proposal": row(0, origin=replace(HISTORY, transition=Transition.DRAIN)),
    r"rows \[3\] are in no group": with_rows(anchor(5)),
    "in that order": objective(canaries=OBJECTIVE.canaries[::-1]),
    "is not in the roster": canary(3, row=3),
    "bounds must be finite": canary(3, upper=INF),
    "above its upper bound": canary(3, lower=6.0),
    "memory_limit is 0": canary(5, memory_limit=0),
    "work_limit is 0": canary(5, work_limit=0),
    r"must be \+0.0": canary(4, lower=-0.0),
    "must be a symbolic anchor": canary(1, row=1),
    "three increasing obligations": canary(1, obligations=(1, 3, 2)),
    "obligation 21 is beyond the window": canary(4, obligations=(1, 2, 21)),
    "before the answer": canary(1, obligations=(0, 2, 3)),
    "after the answer": canary(1, obligations=(1, 2, 4)),
    "not followed by truth token 2": objective(truth_tokens=(3, 2, 4, 5)),
    "cannot have obligations": canary(2, obligations=(1, 2, 3)),
    "cannot protect": canary(3, protected=(2,)),
    "protected positions must be strictly": canary(2, protected=(3, 2)),
    "protected position 21 is beyond": canary(2, protected=(21,)),
    "has no retention label": canary(2, protected=(0,)),
}


@pytest.mark.parametrize("fault", DOMAIN_RULES)
def test_each_domain_rule(fault):
    with pytest.raises(InputError, match=fault):
        DOMAIN_RULES[fault]()


@pytest.mark.parametrize("fault", ROSTER_RULES)
def test_each_roster_rule(fault):
    sound = {"rows": ROWS, "objective": OBJECTIVE, "domain": DOMAIN, "task": TASK}
    with pytest.raises(CmfjaxError, match=fault):
        admit(**sound | ROSTER_RULES[fault])


def test_rows_take_their_basis_from_their_provenance():
    assert [r.basis for r in ROWS] == list(Basis)
    assert [parse_view(r.data).identity for r in ROWS] == [r.identity for r in ROWS]


def test_the_frozen_law():
    assert frozen_coefficients(-4, 2) == (1, 1, 1, 1, 1, 1, 1 / 4, 1 / 16, 1)
    assert frozen_coefficients(0, 0.5) == (1,) * 9


def sha256(layout, *values):
    return hashlib.sha256(struct.pack(layout, *values)).digest()


def test_identities_follow_their_recipes():
    tag, geometry = b"xlog.semantic.training-domain.v1", (21, 0, 1, 2, 1, 300)
    manifests = (1, MANIFEST.identity, 8, 64, 4, 4096)
    seed = (1, b"7", DOMAIN.mask_policy)
    assert DOMAIN.identity == sha256("<33sQ32s4Q6QQ1s32s", tag, *manifests, *geometry, *seed)

    canaries = [
        sha256(
            f"<33s3Q2d2Q3QQ{len(c.protected)}Q32s32s32s4Q",
            *(b"xlog.semantic.training-canary.v3", 3, c.kind, c.row, c.lower, c.upper),
            *(c.memory_limit, c.work_limit, *c.obligations, len(c.protected), *c.protected),
            *(ROWS[c.row].identity, ROWS[c.row].content_identity, TASK.identity, 2, 3, 4, 5),
        )
        for c in OBJECTIVE.canaries
    ]
    groups = [
        value
        for kind, at in enumerate([0, 0, 0, 0, 0, 1, 2, 0], 1)
        for value in (kind, 1, 1, at, ROWS[at].identity, ROWS[at].content_identity)
    ]
    wanted = sha256(
        "<36sQ32s2d9f32sQ4QQ" + "4Q32s32s" * 8 + "Q160s",
        *(
            b"xlog.semantic.training-objective.v3",
            3,
            TASK.identity,
            -2,
            3,
            *[1] * 6,
            1 / 3,
            1 / 9,
            1,
        ),
        *(OBJECTIVE.cost_unit, 100, 2, 3, 4, 5, 8, *groups, 5, b"".join(canaries)),
    )
    roster = admit(ROWS, OBJECTIVE, DOMAIN, TASK)
    assert roster.identity == roster.objective[1:5].tobytes() == wanted
    assert [record[24:].tobytes() for record in roster.canaries] == canaries


def test_identities_equal_those_from_the_admission_code_of_xlog():
    texts = [[10, 11, 12, 13, 14, 15], [16, 17, 18, 19, 20, 21, 22], [25, 26, 3, 4, 3]]
    episode = build_view(DOMAIN, texts[0], 3, branches=BRANCHES, masked=[1, 3])
    rows = [
        Row.of(episode, DOMAIN, origin=HISTORY),
        Row.of(build_view(DOMAIN, texts[1], 2, masked=[1]), DOMAIN),
        Row.of(build_view(DOMAIN, texts[2], 2, masked=[3]), DOMAIN, task_content=TASK.content),
    ]
    assert DOMAIN.identity.hex().startswith("6ed2c0842bf834f4872f8d7710cd5ba1")
    objective_identity = admit(rows, OBJECTIVE, DOMAIN, TASK).identity
    assert objective_identity.hex().startswith("c4c4026f20e9d0bbc7de8eba9a69529b")


def edited(index, column, slot, value):
    view = parse_view(ROWS[index].data)
    getattr(view.columns, column)[slot] = value
    data = view.to_bytes()
    return changed(ROWS, index, data=data, bytes_identity=hashlib.sha256(data).digest())


@pytest.mark.parametrize(
    ("column", "slot", "value"),
    [
        ("token_ids", 0, -5),
        ("mask_labels", 0, 9),
        ("mask_weights", 0, 2.0),
        ("ar_labels", 0, -1),
        ("retention_labels", 0, 9),
        ("branch_labels", 0, 9),
        ("branch_ids", 0, 7),
        ("source_slots", 1, 0),
        ("logical_positions", 1, 9),
        ("kinds", 0, 1),
        ("parents", 2, 0),
    ],
)
def test_unchecked_columns_are_admitted_as_xlog_admits_them(column, slot, value):
    rows = edited(1, column, slot, value)
    with pytest.raises(CmfjaxError, match="row 1"):
        admit(rows, OBJECTIVE, DOMAIN, TASK)
    roster = admit(rows, OBJECTIVE, DOMAIN, TASK, check_columns=False)
    assert getattr(roster.columns, column)[1, slot] == value


def test_what_is_refused_even_with_unchecked_columns():
    for rows, fault in [
        (edited(1, "token_ids", 20, 9), "lacks pad_id or mask_id at index"),
        (edited(1, "parents", 0, 2**40), "parents beyond int32"),
    ]:
        with pytest.raises(CmfjaxError, match=fault):
            admit(rows, OBJECTIVE, DOMAIN, TASK, check_columns=False)
    unanswered = with_rows(anchor(5, answer_start=2)) | group(6, rows=[1, 3], denominator=2)
    assert len(admit(**unanswered, domain=DOMAIN, task=TASK, check_columns=False)) == 4


def test_a_replay_must_be_exactly_a_frozen_member():
    second = Row.of(build_view(DOMAIN, [7, 8, 9], 1, masked=[0]), DOMAIN, origin=HISTORY)
    groups = changed(OBJECTIVE.groups, 7, rows=[0, 3], denominator=2)
    roster = admit([*ROWS, second], replace(OBJECTIVE, groups=groups), DOMAIN, TASK)
    assert (roster.actor_member(0, ROWS[0]), roster.actor_member(3, second)) == (0, 1)
    assert (roster.edit_member(0, ROWS[0]), roster.edit_member(3, second)) == (0, None)
    for ordinal, replay in [
        (0, second),
        (1, ROWS[1]),
        (9, second),
        (3, replace(second, origin=replace(HISTORY, proposal=6))),
        (3, replace(second, content_identity=OTHER)),
        (3, Row.of(build_view(DOMAIN, [7, 8, 9], 1, masked=[1]), DOMAIN, origin=HISTORY)),
    ]:
        assert roster.edit_member(ordinal, replay) is None
        with pytest.raises(InputError, match="frozen actor group"):
            roster.actor_member(ordinal, replay)
    with pytest.raises(InputError, match="training_seed is not"):
        roster.edit_member(0, replace(ROWS[0], training_seed="8"))


def test_examples_and_anchors_become_a_roster_that_selects():
    examples = [([5, 6], [7]), ([5], [6, 7]), ([5, 6], [7]), (np.array([8]), [9])]
    anchors = [([1, 2], [3, 4]), ([4], [2, 2, 9, 1])]
    roster = build_roster(examples, anchors, drift=3.0)
    assert (len(roster), roster.canary_rows, roster.rules[2].upper) == (5, (4, 3, 3, 4, 0), 3.0)
    assert (roster.actor_rows, roster.answers.tolist()) == ((0, 1, 2), [2, 2, 9])
    ports = select(roster, coordinates(1))
    assert ports.status == 0
    assert ports.retention_labels[:2, :3].tolist() == [[-100, 7, -100], [6, 7, -100]]
    assert build_roster(examples[:2], anchors, drift=3.0).identity != roster.identity
    for fault, arguments in {
        "at least one example": ([], anchors),
        "two different anchors": (examples, anchors[1:] * 2),
        "reply of 3 tokens": (examples, anchors[::-1]),
        r"examples\[0\] has an empty": ([([1], [])], anchors),
        "token ids": ([("a prompt", "a reply")], anchors),
    }.items():
        with pytest.raises(InputError, match=fault):
            build_roster(*arguments)
