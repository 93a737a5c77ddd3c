import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.model import convert, forward, load
from cmfjax.model.generation import greedy_logits
from tests.support import reference, tiny

FAMILIES = [
    "llama", "llama-rope-llama3", "mistral-window", "qwen2", "qwen3-yarn", "qwen2-moe",
    "qwen3-moe", "gemma2", "gemma3",
]  # fmt: skip
TOKENS = np.random.default_rng(0).integers(3, tiny.VOCAB, 12)


def dumped(model, prompts_file, path="batched"):
    prompts = [model.frame.encode_prompt(row["prompt"]) for row in tiny.read_jsonl(prompts_file)]
    logits = dict(greedy_logits(model, prompts, 4, path))
    return np.stack([logits[index] for index in range(len(prompts))])


@pytest.mark.parametrize("family", FAMILIES)
def test_families_match_transformers(shared, tmp_path, family):
    convert(shared / "hf" / family, tmp_path / "m.cmf", "f32")
    logits = dumped(load(tmp_path / "m.cmf"), shared / "hf/prompts.jsonl")
    np.testing.assert_allclose(logits, np.load(shared / "hf" / family / "logits.npy"), atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("path", ["batched", "single"])
def test_smollm2_matches_transformers(shared, smollm2, path):
    expected = np.load(shared / "hf/smollm2.npz")
    logits = dumped(load(smollm2), shared / "hf/smollm2.prompts.jsonl", path)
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
