"""Models that are quantised, masked or sharded compute what their plain values do."""

import json

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from cmfjax import cmf, trace
from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.masks import Mask
from cmfjax.engine.generation import greedy_logits
from cmfjax.errors import CmfjaxError
from cmfjax.model import convert, forward, load
from cmfjax.model.nn.masking import apply_mask
from tests.support import reference, tiny

TOKENS = np.arange(20, 32)


def logits_of(model, weights=None):
    return forward(model.config, weights or model.weights, TOKENS[None])[0]


def values_of(path):
    file = cmf.open(path)
    return {name: file.dequantize(name) for name in file.tensors}


def write_plain(like, tensors, path, arch=None):
    file = cmf.open(like)
    header = {"arch": file.header["arch"] | (arch or {}), "quant_type": "F32"}
    plain = [cmf.Tensor(name, "f32", values) for name, values in tensors.items() if is_trunk(name)]
    cmf.write(path, header, plain, vocab=file.vocab)
    return load(path)


def mask_of(**bits):
    rows = {part: np.array(values, bool) for part, values in bits.items()}
    return Mask(
        "m",
        "Normal",
        {k: (np.packbits(v, axis=1, bitorder="little"), v.shape[1]) for k, v in rows.items()},
    )


@pytest.mark.parametrize(
    ("quant", "share"), [("q8", 0.28), ("q8_2f", 0.29), ("q4", 0.17), ("q4t", 0.17), ("q4tp", 0.17)]
)
def test_packed_weights_are_small_and_match_float64(checkpoint, tmp_path, quant, share):
    convert(checkpoint, tmp_path / "m.cmf", quant)
    packed, widened = (load(tmp_path / "m.cmf", packed=flag) for flag in (True, False))
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(m.weights)) for m in (packed, widened)]
    assert sizes[0] < share * sizes[1]
    [(_, logits)] = greedy_logits(packed, [TOKENS.tolist()], 1, 1)
    expected = reference.logits(values_of(tmp_path / "m.cmf"), [*TOKENS, logits[0].argmax()])
    np.testing.assert_allclose(logits, expected[-2:], atol=1e-4)


def test_packed_experts(shared, tmp_path):
    convert(shared / "hf/qwen2-moe", tmp_path / "m.cmf", "q4")
    packed, widened = (load(tmp_path / "m.cmf", packed=flag) for flag in (True, False))
    assert packed.weights.layers[0].ffn.experts.up.nibbles.shape[0] == 4
    np.testing.assert_allclose(logits_of(packed), logits_of(widened), atol=1e-4)


def test_a_mask_switches_off_neurons_heads_and_layers(genome):
    neurons, tensors = np.random.default_rng(0).random((3, tiny.WIDTH)) < 0.5, tiny.random_tensors()
    mask = mask_of(ffn=neurons, heads=[[1, 0, 1, 1]] * 3, layers=[[1, 0, 1]])
    for layer in range(3):
        tensors[f"model.layers.{layer}.mlp.down_proj.weight"] *= neurons[layer] * (layer != 1)
        tensors[f"model.layers.{layer}.self_attn.o_proj.weight"] *= np.repeat([1, 0, 1, 1], 16) * (
            layer != 1
        )
    model = load(genome)
    logits = logits_of(model, apply_mask(model.config, model.weights, mask))
    np.testing.assert_allclose(logits, reference.logits(tensors, TOKENS), atol=1e-4)


def test_an_expert_mask_limits_the_choice_but_not_the_softmax(shared, tmp_path):
    convert(shared / "hf/qwen2-moe", tmp_path / "m.cmf", "f32")
    model, router = (
        load(tmp_path / "m.cmf"),
        values_of(tmp_path / "m.cmf")["model.layers.0.mlp.gate.weight"],
    )
    mask = mask_of(
        ffn=np.ones((2, 64)), heads=np.ones((2, 4)), layers=[[1, 0]], experts=[[1, 0, 1, 0]] * 2
    )
    with trace.capture() as captured:
        logits_of(model, apply_mask(model.config, model.weights, mask))
    seen = captured.values
    shares = np.exp(log_softmax(seen[0, "ffn_norm"] @ router.T, -1))[..., [0, 2]]
    assert set(seen[0, "moe_router_indices"].ravel()) == {0, 2}
    np.testing.assert_allclose(seen[0, "moe_router"], -np.sort(-shares), atol=1e-6)
    np.testing.assert_array_equal(seen[1, "post_ffn_residual"], seen[0, "post_ffn_residual"])


def test_upstreams_masks_and_legacy_skill(shared, tmp_path, cli):
    path = shared / "cmf/qwen2-masks-skill.cmf"
    stated = json.loads(path.with_suffix(".masks.json").read_text())["half"]
    tensors = values_of(path)
    np.testing.assert_allclose(
        logits_of(load(path)), logits_of(write_plain(path, tensors, tmp_path / "a.cmf")), atol=1e-5
    )
    tensors |= {
        name.removeprefix("skill.demo."): t for name, t in tensors.items() if not is_trunk(name)
    }
    for layer in range(2):
        tensors[f"model.layers.{layer}.mlp.down_proj.weight"] *= stated["ffn_masks"][layer]
        tensors[f"model.layers.{layer}.self_attn.o_proj.weight"] *= np.repeat(
            stated["head_masks"][layer], 8
        )
    by_hand = write_plain(path, tensors, tmp_path / "b.cmf")
    np.testing.assert_allclose(
        logits_of(load(path, "demo", task="half")), logits_of(by_hand), atol=1e-5
    )
    refused = cli(
        "dump-logits", path, "--prompts-jsonl", shared / "hf/prompts.jsonl", "--out", tmp_path / "d"
    )
    assert refused.code == 2
    assert "mask catalog" in refused.err


def test_shards_run_as_one_model_and_must_all_be_there(shared, tmp_path):
    first = shared / "cmf/moe-00001-of-00002.cmf"
    whole = write_plain(first, values_of(first), tmp_path / "whole.cmf")
    np.testing.assert_array_equal(logits_of(load(first)), logits_of(whole))
    with pytest.raises(CmfjaxError, match="open the one ending in -00001"):
        cmf.open(shared / "cmf/moe-00002-of-00002.cmf")
    (tmp_path / first.name).write_bytes(first.read_bytes())
    with pytest.raises(CmfjaxError, match=r"00002-of-00002.cmf: No such file"):
        cmf.open(tmp_path / first.name)


@pytest.mark.parametrize("arch", [{"num_loops": 2}, {"mla": {"rank": 8}}, {"new_key": 1}])
def test_a_header_setting_that_is_not_implemented_is_refused_by_name(genome, tmp_path, arch):
    with pytest.raises(CmfjaxError, match=next(iter(arch))):
        write_plain(genome, tiny.random_tensors(), tmp_path / "m.cmf", arch)


def test_perplexity_matches_float64(genome, tmp_path, cli):
    text = " ".join(tiny.short_general_prompts()[:20])
    (tmp_path / "t.txt").write_text(text)
    ids = load(genome).frame.encode(text)[:50]
    log_shares = log_softmax(reference.logits(tiny.random_tensors(), ids[:-1]), 1)
    result = cli("ppl", genome, "--file", tmp_path / "t.txt", "--tokens", 50, "--json").json
    assert result["ppl"] == pytest.approx(
        np.exp(-log_shares[np.arange(49), ids[1:]].mean()), rel=1e-4
    )
