from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import trace
from cmfjax.engine.generation import greedy_logits
from cmfjax.errors import InputError
from cmfjax.model import convert, forward, load
from tests.support import peers, reference, tiny

TOKENS = np.random.default_rng(0).integers(3, tiny.VOCAB, 12)


def dumped(model, prompts_file, rows=None):
    prompts = [model.frame.encode_prompt(row["prompt"]) for row in tiny.read_jsonl(prompts_file)]
    logits = dict(greedy_logits(model, prompts, 4, rows))
    return np.stack([logits[index] for index in range(len(prompts))])


@pytest.mark.parametrize("family", peers.FAMILIES)
def test_families_match_transformers(shared, tmp_path, family):
    convert(shared / "hf" / family, tmp_path / "m.cmf", "f32")
    logits = dumped(load(tmp_path / "m.cmf"), shared / "hf/prompts.jsonl")
    np.testing.assert_allclose(logits, np.load(shared / "hf" / family / "logits.npy"), atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("rows", [None, 1])
def test_smollm2_matches_transformers(shared, smollm2, rows):
    expected = np.load(shared / "hf/smollm2.npz")
    logits = dumped(load(smollm2, frame="classic"), shared / "hf/smollm2.prompts.jsonl", rows)
    assert np.abs(np.take_along_axis(logits, expected["ids"], -1) - expected["logits"]).max() < 2e-3
    best = np.take_along_axis(expected["ids"], expected["logits"].argmax(-1)[..., None], -1)
    np.testing.assert_array_equal(logits.argmax(-1), best[..., 0])


def test_forward_matches_float64_eagerly_and_under_jit(genome):
    model, expected = load(genome), reference.logits(tiny.random_tensors(), TOKENS)
    for function in (forward, jax.jit(forward, static_argnums=0)):
        logits = function(model.config, model.weights, jnp.asarray(TOKENS)[None])
        np.testing.assert_allclose(logits[0], expected, atol=1e-4)


def test_explicit_positions_and_mask_let_tokens_come_in_any_order(genome):
    model, order = load(genome), np.random.default_rng(1).permutation(len(TOKENS))
    mask = order[:, None] >= order[None, :]
    logits = forward(model.config, model.weights, TOKENS[order][None], order[None], mask[None])
    np.testing.assert_allclose(
        logits[0], reference.logits(tiny.random_tensors(), TOKENS)[order], atol=1e-4
    )


def test_experts_that_no_token_chose_are_not_computed(shared, tmp_path):
    convert(shared / "hf/qwen3-moe", tmp_path / "m.cmf", "f32")
    model, token = load(tmp_path / "m.cmf"), np.array([[7]])
    with trace.capture(["moe_router_indices"]) as captured:
        clean = forward(model.config, model.weights, token)
    chosen = np.isin(np.arange(4), captured.values[0, "moe_router_indices"])[:, None, None]
    moe = model.weights.layers[0].ffn
    poisoned = replace(
        moe, experts=jax.tree.map(lambda w: jnp.where(chosen, w, jnp.nan), moe.experts)
    )
    np.testing.assert_allclose(
        forward(model.config, model.weights.with_ffns({0: poisoned}), token), clean, atol=1e-6
    )


def test_an_additive_mask_is_refused_and_zeros_and_ones_are_read(genome):
    model, causal = load(genome), np.tri(len(TOKENS), dtype=bool)[None]

    def run(mask):
        return forward(model.config, model.weights, TOKENS[None], mask=mask)

    for additive in (np.where(causal, 0, -np.inf), np.where(causal, 0, -9999), causal * 0.0):
        with pytest.raises(InputError, match="additive"):
            run(additive)
    with pytest.raises(InputError, match="additive"):
        jax.jit(run)(np.where(causal, 0, -1e9))
    np.testing.assert_array_equal(run(causal.astype(np.float32)), run(causal))


@pytest.mark.parametrize("token", [tiny.VOCAB, 99999, -100, -1])
def test_a_token_outside_the_vocabulary_is_refused(genome, token):
    model = load(genome)
    with pytest.raises(InputError, match=f"token {token} is outside"):
        forward(model.config, model.weights, jnp.array([[5, token]]))


@pytest.mark.parametrize(("family", "quant"), [("llama", "f32"), ("qwen3-moe", "q8")])
def test_forward_exports_with_a_symbolic_batch_and_length(shared, tmp_path, family, quant):
    convert(shared / "hf" / family, tmp_path / "m.cmf", quant)
    model, tokens = load(tmp_path / "m.cmf", packed=True), np.arange(15, dtype="i4").reshape(3, 5)
    run = jax.jit(lambda tokens: forward(model.config, model.weights, tokens))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), jnp.int32)
    np.testing.assert_allclose(jax.export.export(run)(shape).call(tokens), run(tokens), atol=1e-4)
