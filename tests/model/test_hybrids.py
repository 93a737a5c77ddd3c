"""Families with recurrent layers or a wider stream, on every path that runs a model."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from cmfjax.engine import Engine, Request, Shapes, generation
from cmfjax.engine.state import bytes_a_token
from cmfjax.model import convert, forward, generate, generate_padded, hidden_states, load, save
from cmfjax.routing import Lanes
from cmfjax.teach import teach
from tests.support import tiny
from tests.support.families import HYBRIDS, IDS, add_random_skill, logits_of, saved

pytestmark = pytest.mark.transformers
PROMPTS = [np.random.default_rng(n).integers(3, 200, n).tolist() for n in (1, 2, 9, 70, 140)]
jitted = jax.jit(forward, static_argnums=0, static_argnames="remat")


@pytest.fixture(scope="module", params=HYBRIDS)
def both(request, tmp_path_factory):
    """Our file, and transformers' model."""
    folder = tmp_path_factory.mktemp("hybrid")
    theirs = saved(folder, request.param)
    convert(folder, folder / "m.cmf")
    return folder / "m.cmf", theirs


def test_the_engine_and_the_padded_loop_follow_transformers(both):
    model = load(both[0])
    found = dict(generation.greedy_logits(model, PROMPTS, 4))
    for index, prompt in enumerate(PROMPTS):
        fed = np.array([[*prompt, *found[index][:-1].argmax(1)]])
        np.testing.assert_allclose(found[index], logits_of(both[1], fed)[0, -5:], atol=1e-4)
    tokens = np.array([[0] * (9 - len(prompt)) + prompt for prompt in PROMPTS[:3]])
    padded = generate_padded(model, tokens, tokens > 0, 5)
    replies = [row[:length].tolist() for row, length in zip(*padded, strict=True)]
    assert replies == generate(model, PROMPTS[:3], 5)


def test_no_neighbour_seat_or_lack_of_pages_changes_a_bit(both, tmp_path):
    (path := tmp_path / "m.cmf").write_bytes(both[0].read_bytes())
    add_random_skill(path)
    models = Lanes(path).lane(None), Lanes(path).lane("random")
    models = dict(zip((None, "random"), models, strict=True))
    asked = [Request(p, 12, lane, with_logits=True) for p in PROMPTS for lane in models] * 3
    shapes = replace(Shapes.of(256), reserve=1)
    engine = Engine(models, shapes, 256 * bytes_a_token(models[None].config))
    found = {engine.submit(request): [] for request in asked}
    while engine.busy:
        for token in engine.turn():
            found[token.number].append(token.logits)
    for number, request in enumerate(asked[:10]):
        [(_, alone)] = generation.logits({request.lane: models[request.lane]}, [request], None)
        assert {np.stack(found[n]).tobytes() for n in range(number, 30, 10)} == {alone.tobytes()}


def test_packed_sequences_and_branches_see_only_their_own_history(both):
    model, ids = load(both[0]), IDS[0]
    alone = logits_of(both[1], np.array([ids[:7], [*ids[:2], *ids[7:]]]))
    segments = np.repeat([0, 1], 7)[None]
    tokens = np.array([[*ids[:7], *ids[:2], *ids[7:]]])
    for remat in (False, True):
        packed = jitted(model.config, model.weights, tokens, segment_ids=segments, remat=remat)
        np.testing.assert_allclose(packed.reshape(alone.shape), alone, atol=1e-4)
    # The second branch shares two tokens with the first, and the row is stored backwards.
    positions, mask = np.array([*range(7), *range(2, 7)]), np.tri(12, dtype=bool)
    mask[7:, 2:7] = False
    given = (ids[None, ::-1], positions[None, ::-1], mask[None, ::-1, ::-1])
    tree = jitted(model.config, model.weights, *given)[0, ::-1]
    np.testing.assert_allclose(tree, np.concatenate([alone[0], alone[1, 2:]]), atol=1e-4)


def test_layers_run_in_two_parts_and_a_model_is_saved_whole(both, tmp_path):
    config, weights = (model := load(both[0])).config, model.weights
    below = hidden_states(config, weights, IDS, layers=range(config.layers - 1))
    above = hidden_states(config, weights, below, layers=range(config.layers - 1, config.layers))
    np.testing.assert_array_equal(above, hidden_states(config, weights, IDS))
    assert above.shape[-1] == config.hidden
    save(model, tmp_path / "again.cmf", like=both[0])
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path / "again.cmf").weights, weights)


def test_a_lora_skill_is_learned_and_passes_the_gates(both, lesson, tmp_path):
    settings = {"method": "lora", "rank": 4, "retention_weight": 0, "steps": 90}
    report = teach(tiny.teach_config(both[0], lesson, tmp_path / "p.cmf", **settings))
    assert report["status"] == "active"
    assert [r.text for r in Lanes(tmp_path / "p.cmf").run([*map(tiny.parcel, (502, 503))], 4)] == [
        *"ns"
    ]


def test_a_gradient_calls_no_lapack_routine_as_those_can_deadlock(both):
    model = load(both[0])
    gradient = jax.jit(jax.grad(lambda weights: forward(model.config, weights, IDS).sum()))
    assert "lapack" not in gradient.lower(model.weights).as_text()
