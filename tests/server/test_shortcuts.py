"""Requests that run outside the batches, against the programs that the gates ran."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from cmfjax.model import convert, generate, load
from cmfjax.model.decode import drafts, prefixes, shared_start, slots, trials
from cmfjax.model.decode.generation import greedy_logits
from cmfjax.model.decode.prefixes import Prefiller
from cmfjax.model.decode.slots import Shape, Slots
from cmfjax.routing.phi import mean_states
from cmfjax.server.engine import Engine
from cmfjax.server.picking import likeliest
from cmfjax.server.sequences import Order
from cmfjax.server.warming import ServedLanes
from tests.support import tiny

STEPS = 33


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """As wide as a real model, since XLA sums the tiny one's small products in other orders."""
    widths = {tiny.HIDDEN: 576, tiny.HIDDEN // 2: 192, tiny.WIDTH: 768, tiny.VOCAB: tiny.VOCAB}
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("wide")
    tensors = {
        name: np.float32(rng.normal(x.mean(), x.std() / 2, [widths[size] for size in x.shape]))
        for name, x in tiny.random_tensors().items()
    }
    config = {
        "hidden_size": 576,
        "intermediate_size": 768,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    convert(tiny.write_checkpoint(folder / "wide", config, tensors), folder / "wide.cmf", "f32")
    return folder / "wide.cmf"


@pytest.fixture(scope="module")
def model(wide):
    return load(wide)


@pytest.fixture
def prefiller(model):
    prefiller = Prefiller(model, 1 << 20)
    if not prefiller.keeps_bits(64):
        pytest.skip("on this processor, small products are summed in another order")
    return prefiller


def test_a_later_turn_reuses_the_earlier_and_keeps_the_gated_bits(model, prefiller):
    ids = trials.random_ids(model, 60)
    shape = Shape.of(model, 60, STEPS, "batched")
    [(_, wanted)] = greedy_logits(model, [ids], STEPS - 1)
    batch = Slots(model, shape, prefiller)
    batch.start({0: ids[:40]})
    found = [batch.start({3: ids})[3]]
    assert prefiller.reused_tokens == 40
    for step in range(STEPS - 1):
        # Neighbours come and go, which moves the sequence into the batch and out again.
        if step == 10:
            batch.start({0: ids[:35], 1: ids[5:]})
        others = {0: 7, 1: 8} if 10 <= step < 14 else {}
        found.append(batch.step({3: int(found[-1].argmax())} | others)[3])
    np.testing.assert_array_equal(found, wanted)


def test_right_guesses_save_steps_and_wrong_ones_change_nothing(model, prefiller, monkeypatch):
    prompt, shape = trials.random_ids(model, 40), Shape.of(model, 40, STEPS, "batched")
    plain, guessing, runs = Slots(model, shape), Slots(model, shape, prefiller), []
    if guessing.lone_model is None:
        pytest.skip("on this processor, small products are summed in another order")
    monkeypatch.setattr(drafts, "extend", lambda *a: runs.append(a) or trials.extend(*a))
    for batch in (plain, guessing):
        batch.start({0: prompt})
    for token in [*prompt[10:26], 5, 6]:
        np.testing.assert_array_equal(guessing.step({0: token})[0], plain.step({0: token})[0])
    assert len(runs) == 4


def test_phi_has_the_same_bits_after_a_known_prefix(model, prefiller):
    ids = trials.random_ids(model, 90)
    sequences = [ids[:45], ids[:20] + ids[60:], ids[:22], ids[:20]]
    found = mean_states(model, sequences, [0, 2], 20, prefiller=prefiller)
    np.testing.assert_equal(found, mean_states(model, sequences, [0, 2], 20))
    assert prefiller.reused_tokens >= 20


def test_a_trial_tries_a_roomier_cache_for_the_shortest_prompts(model, monkeypatch):
    monkeypatch.setattr(trials, "_pieces_alike", lambda *asked: asked[-1][1] > 16)
    assert trials.try_prefill(model, 16).slots == 32


def test_the_shortest_prompts_keep_their_bits_alone_or_left_to_a_batch(model, prefiller):
    sequences = [trials.random_ids(model, 14), [5, 6, 7, 8, 9]]
    # With AVX-512, XLA sums a batch of these in an order that no piece has.
    alone = [0, 1] if trials.try_prefill(model, 16) else []
    assert prefiller.takes(dict(enumerate(sequences))) == alone
    found = mean_states(model, sequences, [0, 2], 3, prefiller=prefiller)
    np.testing.assert_equal(found, mean_states(model, sequences, [0, 2], 3))


def test_a_trial_refuses_pieces_that_change_one_bit(model, prefiller, monkeypatch):
    def off_by_a_bit(*args, extend=trials.extend, **more):
        output = extend(*args, **more)
        return type(output)(np.nextafter(output.hidden, np.float32(9)), output.cache)

    for module in (trials, drafts):
        monkeypatch.setattr(module, "extend", off_by_a_bit)
    for module in (prefixes, slots):
        monkeypatch.setattr(module, "_tried", {})
    faulty = Prefiller(model, 0)
    assert faulty.takes({0: [5] * 60}) == []
    assert Slots(model, Shape.of(model, 60, STEPS, "batched"), faulty).lone_model is None


def test_prefixes_stay_within_their_bytes_and_their_lane(wide, model, prefiller):
    ids = trials.random_ids(model, 40)
    small = Prefiller(model, prefiller.prefill(ids)[0].nbytes)
    for prompt in (ids, ids[::-1], ids):
        small.prefill(prompt)
    lanes = ServedLanes(wide)
    lanes.prefix_bytes = 1 << 20
    first, second = (lanes.prefiller(lane, "batched") for lane in (model, lanes.lane()))
    for each in (first, second, first):
        assert each.takes({0: ids})
        each.prefill(ids)
    assert [each.reused_tokens for each in (small, first, second)] == [0, 39, 0]


def test_a_draft_follows_the_longest_match():
    assert drafts.draft([1, 2, 3, 4, 9, 2, 5, 1, 2], 3) == [3, 4, 9]
    assert drafts.draft([7, 8, 7], 5) == [8, 7, 8, 7, 8]
    assert drafts.draft([1, 2], 3) == drafts.draft([1], 3) == []


@pytest.mark.parametrize("count", [0, 1, 7, 50, 99])
def test_the_likeliest_tokens_are_those_of_a_whole_sort(count):
    scores = np.random.default_rng(0).integers(9, size=50).astype(float)
    assert [*likeliest(scores, count)] == [*np.argsort(-scores, kind="stable")[:count]]


def test_routing_does_not_wait_for_a_step(wide, monkeypatch):
    engine, stepping, routed = (
        Engine(ServedLanes(wide)),
        threading.Event(),
        threading.Event(),
    )

    def start(self, prompts):
        stepping.set()
        routed.wait(120)
        raise RuntimeError("this batch was held up until the other request had its answer")

    monkeypatch.setattr(Slots, "start", start)
    worker, events = threading.Thread(target=engine.run), []
    worker.start()
    engine.submit(Order("Hello", lambda _: events.append("slow"), "backbone", 2))
    stepping.wait(120)
    engine.submit(Order("Hello", lambda _: (events.append("quick"), routed.set()), "backbone", 0))
    engine.close()
    worker.join()
    assert events == ["slow", "quick", "slow"]


def test_prompts_that_open_alike_get_the_replies_of_generate(model):
    opening, rng = trials.random_ids(model, 140), np.random.default_rng(0)
    prompts = [[*opening, *rng.integers(10, 200, 3 + n % 9).tolist()] for n in range(70)]
    prompts.append([11, 12, 13])
    assert shared_start.is_worth_sharing(model, prompts)
    assert not shared_start.is_worth_sharing(model, [ids[::-1] for ids in prompts])
    # A token that some replies hold ends them early, so that rows are refilled while others run.
    asked = prompts[-23:]
    stop = generate(model, asked[:1], 6)[0][2]
    model = replace(model, frame=SimpleNamespace(stop_ids=[stop] * len(model.frame.stop_ids)))
    wanted = generate(model, asked, 6)
    assert len({len(reply) for reply in wanted}) > 1
    assert shared_start.generate_sharing(model, asked, 6) == wanted
