"""A reply's bits alone, against its bits on random schedules of the real programs."""

from collections import defaultdict, namedtuple
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmfjax.engine import Engine, Request, Shapes, generation, programs, scheduler
from cmfjax.engine.scheduler import Plan
from cmfjax.engine.state import bytes_a_token, empty_state
from cmfjax.engine.step import lay_out
from cmfjax.errors import InputError
from cmfjax.model import Sampling, convert, forward, load
from cmfjax.model.sampling import GREEDY
from cmfjax.model.settings import computing_in
from cmfjax.routing import Lanes
from tests.support import peers

LONGEST = 12
SAMPLINGS = [GREEDY, Sampling(), Sampling(1.5, 0, 0.95, 1.3), Sampling(0, repetition_penalty=2)]
OPENINGS = [np.random.default_rng(n).integers(3, 200, n).tolist() for n in (0, 9, 64, 130)]
REQUESTS = st.builds(
    lambda start, rest, **fields: Request((*start, *rest), with_logits=True, **fields),
    st.sampled_from(OPENINGS),
    st.lists(st.integers(3, 6), min_size=1, max_size=5),
    max_tokens=st.integers(1, LONGEST),
    lane=st.sampled_from([None, None, "a", "b", "c"]),
    sampling=st.sampled_from(SAMPLINGS),
    key=st.sampled_from([(0, 1), (7, 7)]),
    top_logprobs=st.sampled_from([None, 2]),
)
SCHEDULES = st.lists(st.tuples(st.integers(0, 12), REQUESTS), min_size=1, max_size=24)


def engine_of(models, tokens=1024, **changes):
    config = next(iter(models.values())).config
    return Engine(models, replace(Shapes.of(160), **changes), tokens * bytes_a_token(config))


def served(engine, arrivals):
    """Each request's tokens, in the order of `arrivals`."""
    places, found, turn = {}, defaultdict(list), 0
    while engine.busy or turn <= max(when for when, _ in arrivals):
        places |= {engine.submit(r): n for n, (when, r) in enumerate(arrivals) if when == turn}
        for token in engine.turn():
            found[places[token.number]].append(token)
        turn += 1
    return [found[place] for place in range(len(arrivals))]


def bits(tokens):
    return [(token.id, token.logits.tobytes()) for token in tokens]


class Sides(namedtuple("Sides", "models alone")):
    def _repr_pretty_(self, printer, _):
        printer.text("...")  # Hypothesis would print every weight


@pytest.fixture(scope="module", params=["f32", "bf16"])
def lanes_and_alone(request, genome, adapted):
    with computing_in(request.param):
        lanes, plain = Lanes(adapted), load(genome)
    models = {name: lanes.lane(name) for name in (None, "a", "b", "c")}

    @cache
    def alone(ids, lane, sampling, key):
        """Cold, with other limits, and for the backbone in a file that has no skill."""
        own = Request(ids, LONGEST + 1, None, (), sampling, key, None, 2, True)
        return [*generation.run({None: models[lane] if lane else plain}, [own], None)]

    return Sides(models, alone)


@settings(max_examples=15, deadline=None)
@given(
    arrivals=SCHEDULES,
    tokens=st.sampled_from([160, 1024]),
    guesses=st.sampled_from([0, 15]),
    reserve=st.sampled_from([1, 128]),
)
def test_no_schedule_changes_a_bit(lanes_and_alone, arrivals, tokens, guesses, reserve):
    models, alone = lanes_and_alone
    replies = served(engine_of(models, tokens, guesses=guesses, reserve=reserve), arrivals)
    for (_, asked), found in zip(arrivals, replies, strict=True):
        expected = alone(asked.ids, asked.lane, asked.sampling, asked.key)[: asked.max_tokens]
        assert bits(found) == bits(expected)
        assert [t.odds for t in found] == [t.odds if asked.top_logprobs else None for t in expected]


def test_a_reply_that_gives_way_goes_on_with_the_same_bits(lanes_and_alone, monkeypatch):
    (models, alone), gave_way, admit = lanes_and_alone, [], scheduler._admit
    monkeypatch.setattr(
        scheduler, "_admit", lambda s: gave_way.append(s.waiting[0].replied) or admit(s)
    )
    asked = [Request((5, n), LONGEST, None, (), SAMPLINGS[2], with_logits=True) for n in (6, 7, 8)]
    replies = served(engine_of(models, 24, reserve=1), [(0, request) for request in asked])
    expected = (alone(r.ids, None, r.sampling, r.key)[:LONGEST] for r in asked)
    assert any(gave_way) and [*map(bits, replies)] == [*map(bits, expected)]


def test_more_skills_than_slots_take_turns_with_the_same_bits(lanes_and_alone):
    models, alone = lanes_and_alone
    asked = [Request((5, 6, 7), 3, lane, with_logits=True) for lane in models]
    replies = served(engine_of(models, slots=1), [(0, request) for request in asked])
    assert [*map(bits, replies)] == [bits(alone(r.ids, r.lane, GREEDY, r.key)[:3]) for r in asked]
    assert len({reply[0].logits.tobytes() for reply in replies}) == len(models)


def test_the_compiler_keeps_the_barriers_around_each_product(model):
    """Without them, whether a step has slots decides what XLA fuses, and so how it rounds."""
    config, step = model.config, lay_out(Plan(True, ()), Shapes.of(64), [])
    state = empty_state(config, Shapes.of(64), 8, config.kinds[:1])
    hidden, flow, _ = programs.begin(config, model.weights.embedding, state.tokens, step)
    layer = config.kinds[0], model.weights.layers[0], (), state.layers[0]
    program = programs.layer_program().lower(config, *layer, hidden, flow, 0).compile()
    assert program.as_text().count(" opt-barrier(") >= 2 * 7


def test_a_slot_gives_what_the_plain_forward_gives_for_that_skill(adapted):
    model, prompt = load(adapted, "a"), OPENINGS[2]
    [(_, found)] = generation.greedy_logits(model, [prompt], 0)
    expected = forward(model.config, model.weights, np.array([prompt]))[0, -1]
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "mistral-window", "qwen2-moe"])
def test_windows_and_experts_hold_over_several_blocks(shared, tmp_path, family):
    assert family in peers.FAMILIES
    convert(shared / "hf" / family, tmp_path / "m.cmf", "f32")
    model = load(tmp_path / "m.cmf")
    prompts = [OPENINGS[3], OPENINGS[3][:70], OPENINGS[1], OPENINGS[2]]
    together = dict(generation.greedy_logits(model, prompts, 3))
    for index, prompt in enumerate(prompts):
        [(_, alone)] = generation.greedy_logits(model, [prompt], 3)
        assert alone.tobytes() == together[index].tobytes()
    fed = np.array([[*prompts[0], *together[0][:-1].argmax(1)]])
    expected = forward(model.config, model.weights, fed)[0, -4:]
    np.testing.assert_allclose(together[0], expected, atol=2e-4)


def test_a_nan_reaches_its_own_request_and_no_later_user_of_its_pages(model):
    embedding = model.weights.embedding
    poisoned = replace(embedding, weight=embedding.weight.at[0].set(np.nan))
    models = {None: replace(model, weights=replace(model.weights, embedding=poisoned))}
    faulty, sound = (Request([*OPENINGS[1], *[n] * 60], 3, with_logits=True) for n in (0, 5))
    first, _, later = served(engine_of(models, 80), [(0, faulty), (0, faulty), (0, sound)])
    assert np.isnan(first[0].logits).all()
    assert bits(later) == bits(served(engine_of({None: model}), [(0, sound)])[0])


def test_the_next_step_is_dispatched_before_a_result_is_read(model, monkeypatch):
    engine, log = engine_of({None: model}, guesses=0), []
    for name in ("_decode", "_land"):
        real = getattr(engine, name)
        monkeypatch.setattr(engine, name, lambda x, f=real, name=name: log.append(name) or f(x))
    served(engine, [(0, Request([5, 6], 3))])
    assert log == ["_decode", "_decode", "_land", "_decode", "_land", "_land"]


def test_pages_are_donated_and_hold_16_bits_in_bf16(lanes_and_alone):
    models, _ = lanes_and_alone
    engine = engine_of(models)
    engine.submit(Request([5, 6], 9))
    engine.turn()
    before = engine._state
    width = 4 if engine.config.precision == "highest" else 2
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(before.layers)} == {width}
    assert sum(x.nbytes for x in jax.tree.leaves(before.layers)) == 1024 * bytes_a_token(
        engine.config
    )
    engine.turn()
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(before))


def test_a_request_that_no_pool_could_hold_is_refused_with_the_reason(model):
    with pytest.raises(InputError, match="need 81 tokens, but the budget for pages holds 80"):
        engine_of({None: model}, 80).submit(Request([5] * 80, 1))
