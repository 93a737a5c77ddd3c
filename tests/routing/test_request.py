"""The pure request against `Lanes`, which packs, buckets and decodes in its own way."""

from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest

from cmfjax.errors import InputError
from cmfjax.model import Sampling, generate, generate_padded
from cmfjax.routing import Lanes, RoutedModel
from tests.support import tables, tiny

PROMPTS = [tiny.parcel(503), "Who wrote Hamlet?", tiny.parcel(510), ""]


@pytest.fixture(scope="module")
def lanes(taught):
    return Lanes(taught.path)


@pytest.fixture(scope="module")
def routed(lanes):
    return RoutedModel.of(lanes)


def test_a_mixed_batch_compiles_once_stays_on_the_device_and_equals_lanes(lanes, routed):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def request(routed, tokens, mask):
        return routed(tokens, mask)

    tokens, mask = routed.encode(PROMPTS)
    spare = (~mask).sum(1).min()
    shifted = [np.roll(x[::-1], spare, 1) for x in (np.where(mask, tokens, -100), mask)]
    batches = jax.device_put([(tokens, mask), shifted])
    with jax.transfer_guard("disallow"), jax.numpy_dtype_promotion("strict"):
        (decided, logits), (_, again) = (request(routed, *batch) for batch in batches)
    decisions = lanes.decide(PROMPTS)
    assert [d.target for d in decisions] == ["parcels", "backbone", "parcels", "backbone"]
    assert [routed.names[lane] for lane in decided.lane] == [d.target for d in decisions]
    np.testing.assert_allclose(decided.phi, lanes.phi(PROMPTS), atol=1e-6)
    for index, expected in lanes.logits(PROMPTS, decisions, 0):
        np.testing.assert_allclose(logits[index], expected[0], atol=1e-5, rtol=1e-6)
    np.testing.assert_array_equal(again[::-1], logits)


def test_vmap_and_export_with_any_batch(routed):
    tokens, mask = routed.encode(PROMPTS)
    expected = routed(tokens, mask)[1]
    mapped = jax.vmap(routed)(tokens[:, None], mask[:, None])[1]
    np.testing.assert_allclose(mapped[:, 0], expected, atol=2e-5)
    shapes = jax.export.symbolic_args_specs((tokens, mask), "b, _")
    exported = jax.export.export(jax.jit(lambda *batch: routed(*batch)))(*shapes)
    decided, found = jax.export.deserialize(exported.serialize()).call(tokens[:3], mask[:3])
    np.testing.assert_allclose(found, expected[:3], atol=2e-5)
    assert decided.scores.target.tolist() == [1, 0, 1]


def test_sampled_replies_are_those_of_lanes(lanes, routed):
    how = {"sampling": Sampling(), "key": jax.random.key(1)}
    _, replies = routed.generate(*routed.encode(PROMPTS), 4, **how)
    texts = [routed.frame.decode(row[:n].tolist()) for row, n in zip(*replies, strict=True)]
    assert texts == [reply.text for reply in lanes.run(PROMPTS, 4, **how)]
    assert replies.lengths.tolist() == [2, 4, 2, 4]


def test_generating_from_a_left_padded_batch_under_jit(lanes):
    model, tokens = lanes.lane(), np.int32([[0, 0, 7, 8], [9, 10, 11, 12]])
    found = jax.jit(generate_padded, static_argnums=3)(model, tokens, tokens > 0, 4)
    assert found.tokens.tolist() == generate(model, [[7, 8], [9, 10, 11, 12]], 4)


def test_bad_input(routed, genome):
    tokens, mask = routed.encode(PROMPTS)
    for batch, words in [
        ((tokens, mask[:2]), "mask has shape"),
        ((tokens, mask * 1.0), "booleans"),
        ((tokens + 9999, mask), "outside"),
        ((np.tile(tokens, 99), np.tile(mask, 99)), "limit"),
    ]:
        with pytest.raises(InputError, match=words):
            routed(*batch)
    with pytest.raises(InputError, match="list of texts"):
        routed.encode("Who wrote Hamlet?")
    with pytest.raises(InputError, match="no router"):
        RoutedModel.of(Lanes(genome))


def test_a_text_that_merges_with_the_frame_is_refused(routed):
    frame = routed.frame
    trimming = SimpleNamespace(
        encode_plain=frame.encode_plain,
        encode_prompt=lambda text: frame.encode_prompt(text.strip()),
    )
    lane = routed._lanes[0]
    changed = replace(routed, _lanes=(replace(lane, model=replace(lane.model, frame=trimming)),))
    with pytest.raises(InputError, match="text 2 has other tokens"):
        changed.encode(["Hi", "Hi "])
    assert changed.encode(["Hi "], exact=False)[1].any()


def test_a_table_is_chosen_and_the_backbone_runs(genome, tmp_path):
    lanes = Lanes(tables.build_routed(genome, tmp_path), include_quarantine=True)
    routed, asked = RoutedModel.of(lanes), [tables.asking("balsam fir")]
    decided = routed.route(*routed.encode(asked))
    assert routed.names[decided.scores.target[0]] == lanes.decide(asked)[0].picked == "plants"
    assert decided.lane.tolist() == [0]


def test_generation_traces_under_export_vmap_and_the_stricter_modes(routed):
    tokens, mask = routed.encode(PROMPTS)

    def reply(tokens, mask):
        return routed.generate(tokens, mask, 3, sampling=Sampling(), key=jax.random.key(0))

    shapes = jax.export.symbolic_args_specs((tokens, mask), "b, _")
    assert str(jax.export.export(jax.jit(reply))(*shapes).out_avals[-2].shape) == "(b, 3)"
    assert jax.eval_shape(jax.vmap(reply), tokens[None], mask[None])[1].tokens.shape == (1, 4, 3)
    for mode in (jax.enable_x64(), jax.numpy_dtype_promotion("strict")):
        with mode:
            assert jax.eval_shape(reply, tokens, mask)[0].phi.dtype == np.float32
