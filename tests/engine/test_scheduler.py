"""The scheduler with no model: a list stands in for the pages, and a hash for the forward."""

import zlib
from collections import defaultdict
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cmfjax.engine import scheduler
from cmfjax.engine.drafts import draft
from cmfjax.engine.scheduler import ON_DEVICE, Entry, Lane, Schedule
from cmfjax.engine.shapes import Shapes
from cmfjax.engine.step import lay_out

SHAPES = Shapes(rows=4, groups=2, page=4, context=48, group_tokens=8, block=8, slots=2, guesses=3)
BACKBONE, FFN = Lane(), Lane("ffn", "ffn")
LANES = [BACKBONE, FFN, *(Lane(name, None, True) for name in "abc")]
STOP = 2


def next_token(lane, tokens):
    """Of so few values that drafts are often right, and prompts often alike."""
    return zlib.crc32(repr((lane.name, [*tokens])).encode()) % 7 % 3


def expected_reply(entry):
    reply = []
    while len(reply) < entry.max_tokens and not {*reply} & {*entry.stop_ids}:
        reply.append(next_token(entry.lane, [*entry.ids, *reply]))
    return reply


class Device:
    """Sees only a step's arrays, as the programs do. Each place holds a token and its lane."""

    def __init__(self, shapes):
        self.shapes, self.tokens, self.lanes, self.prompt_tokens = shapes, {}, {}, 0

    def run(self, plan):
        lanes = {span.entry.lane for span in plan.spans}
        slotted = [lane.name for lane in lanes if lane.adapted]
        [batch] = {lane.batch for lane in lanes}
        assert len(slotted) <= self.shapes.slots
        step = lay_out(plan, self.shapes, slotted)
        assert len(np.unique(step.places)) == step.places.size
        used, picked = [*zip(*np.nonzero(step.walk.owners >= 0), strict=True)], []
        for at in used:
            if step.tokens[at] != ON_DEVICE:
                self.tokens[step.places[at]] = int(step.tokens[at])
            self.lanes[step.places[at]] = batch if step.slots[at] < 0 else slotted[step.slots[at]]
        for at in used:
            places = self.visible(step.walk, at)
            [name] = {self.lanes[place] for place in places}
            picked.append(next_token(Lane(name), [self.tokens[place] for place in places]))
        if plan.decodes:
            self.tokens |= zip(step.next_places[:, 0], picked, strict=False)
        self.prompt_tokens += len(used) * (not plan.decodes)
        return picked

    def visible(self, walk, at):
        own = np.flatnonzero(walk.block_owners[at[0], : walk.counts[at[0]]] == walk.owners[at])
        assert walk.block_starts[at[0], own].tolist() == [
            n * self.shapes.block for n in range(len(own))
        ]
        page = self.shapes.page
        places = walk.pages[at[0], own].reshape(-1, 1) * page + np.arange(page)[None]
        return places.reshape(-1)[: walk.positions[at] + 1]


def serve(arrivals, shapes=SHAPES, pages=64, cancels=()):
    """`arrivals` and `cancels` pair turns with entries and numbers. A step lands one turn late."""
    schedule, device, replies = Schedule.empty(shapes, pages), Device(shapes), defaultdict(list)
    flight, plans = [], []
    for turn in range(10_000):
        schedule = scheduler.submit(schedule, *(entry for when, entry in arrivals if when == turn))
        for number in (number for when, number in cancels if when == turn):
            schedule = scheduler.remove(schedule, number)
        schedule, plan = scheduler.plan(schedule)
        landing, flight = flight, []
        if plan:
            plans.append(plan)
            picked = device.run(plan)
            flight = [(plan, picked)] * plan.decodes
            if plan.decodes and scheduler.needs_result(schedule, plan):
                landing, flight = landing + flight, []
        for step, picked in landing:
            schedule, accepted = scheduler.absorb(schedule, step, picked)
            for number, row, _ in accepted:
                replies[number].append(picked[row])
        if not (schedule.waiting or schedule.running) and turn >= max(t for t, _ in arrivals):
            assert sorted(schedule.pages.idle) == [*range(pages)]
            return replies, plans, device
    raise AssertionError("the schedule never ended")


ENTRIES = st.builds(
    lambda start, rest, **fields: Entry(0, (*[1] * start, *rest), **fields),
    st.sampled_from([0, 4, 9, 20]),
    st.lists(st.integers(0, 2), min_size=1, max_size=12),
    max_tokens=st.integers(1, 16),
    lane=st.sampled_from(LANES),
    stop_ids=st.sampled_from([(), (STOP,)]),
    constrained=st.booleans(),
)


@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 30), ENTRIES), min_size=1, max_size=14),
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 13)), max_size=3),
    st.sampled_from([12, 20, 64]),
    st.sampled_from([1, 4, 7]),
    st.sampled_from([0, 3]),
    st.sampled_from([1, 5, 128]),
)
def test_every_reply_is_right_on_any_schedule(arrivals, cancels, pages, rows, guesses, reserve):
    arrivals = [(turn, replace(entry, number=n)) for n, (turn, entry) in enumerate(arrivals)]
    replies, _, _ = serve(
        arrivals, replace(SHAPES, rows=rows, guesses=guesses, reserve=reserve), pages, cancels
    )
    for _, entry in arrivals:
        found, whole = replies[entry.number], expected_reply(entry)
        cancelled = entry.number in {number for _, number in cancels}
        assert found == (whole[: len(found)] if cancelled else whole)


def test_whole_pages_of_a_prefix_are_shared_within_a_lane_and_never_across():
    def prompt_tokens(second_lane, turn):
        first, second = (*[1] * 10, 0, 0), (*[1] * 10, 2, 2)
        arrivals = [(0, Entry(0, first, 1)), (turn, Entry(1, second, 1, second_lane))]
        return serve(arrivals)[2].prompt_tokens

    assert prompt_tokens(BACKBONE, 0) == prompt_tokens(BACKBONE, 20) == 11 + 3
    assert {prompt_tokens(lane, 20) for lane in LANES[1:]} == {11 + 11}


def test_clients_with_different_salts_share_nothing():
    def prompt_tokens(*salts):
        return serve([(0, Entry(n, (1,) * 12, 1, salt=s)) for n, s in enumerate(salts)])[2]

    assert [prompt_tokens("a", salt).prompt_tokens for salt in "ab"] == [11 + 3, 11 + 11]


def test_replies_with_no_near_limit_run_side_by_side():
    arrivals = [(0, Entry(n, (n,), 47)) for n in range(3)]
    replies, plans, _ = serve(arrivals, replace(SHAPES, guesses=0, reserve=4), pages=12)
    assert len(plans[0].spans) == 3
    assert [replies[entry.number] for _, entry in arrivals] == [
        expected_reply(entry) for _, entry in arrivals
    ]


def test_a_request_waits_for_pages_and_none_overtakes_it():
    arrivals = [(0, Entry(n, (n,) * length, 4)) for n, length in enumerate([20, 20, 2])]
    _, plans, _ = serve(arrivals, pages=8)
    started = [span.entry.number for plan in plans for span in plan.spans]
    assert [*dict.fromkeys(started)] == [0, 1, 2]
    assert 0 not in started[started.index(1) :]


def test_adapters_share_the_backbones_batch_and_other_weights_take_turns_with_it():
    lanes = [BACKBONE, *LANES[2:4], FFN]
    arrivals = [(0, Entry(n, (0, 1), 3, lane)) for n, lane in enumerate(lanes)]
    _, plans, _ = serve(arrivals, replace(SHAPES, guesses=0))
    steps = [[span.entry.number for span in plan.spans] for plan in plans if plan.decodes]
    assert steps == [[0, 1, 2], [3]] * 3


def test_a_long_prompt_does_not_stall_a_running_reply():
    shapes = replace(SHAPES, context=400, guesses=0)
    _, plans, _ = serve([(0, Entry(0, (1,), 9)), (1, Entry(1, (0,) * 390, 1))], shapes, 128)
    assert "p" * 9 not in "".join("pd"[plan.decodes] for plan in plans)


def test_a_right_draft_saves_steps():
    entry = Entry(0, (0, 1, 2, 0, 1, 1, 0, 0, 2, 2, 1), 30)
    steps = [len(serve([(0, entry)], replace(SHAPES, guesses=n))[1]) for n in (3, 0)]
    assert steps[0] < steps[1] == 1 + 30


def test_a_draft_follows_the_longest_match():
    assert draft([5, 1, 2, 3, 9, 2, 4, 1, 2], 3) == (3, 9, 2)
    assert draft([7, 8, 7], 5) == (8, 7, 8, 7, 8)
    assert draft([1, 2, 3], 4) == ()
