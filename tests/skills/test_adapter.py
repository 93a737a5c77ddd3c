import shutil

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.errors import CmfjaxError, FormatError, UnsupportedError
from cmfjax.gates import genome_verify
from cmfjax.gates.checks.identity import check_identity
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.model import forward, load
from cmfjax.routing import Lanes
from cmfjax.skills.lora.adapter import Adapter, append_adapter
from tests.support import adapters, peers, reference, tiny

PROMPTS = ["who wrote Hamlet", "What is my card's limit?", "hi"]


def adopt(path, folder):
    append_adapter(path, "mine", Adapter.read(folder), "cmf-im-v1", {})
    return path


def logits(model, ids):
    return np.asarray(forward(model.config, model.weights, np.array([ids])))[0]


def test_patterns_and_rslora_match_merged_weights_in_float64(genome_copy, tmp_path):
    query, down, value = (
        "model.layers.0.self_attn.q_proj",
        "model.layers.1.mlp.down_proj",
        "model.layers.2.self_attn.v_proj",
    )
    factors = adapters.random_factors({query: 4, down: 9, value: 4})
    # "proj" is only part of a name, and so matches nothing.
    patterns = {"rank_pattern": {"proj": 1, "down_proj": 9}, "alpha_pattern": {r"2\..*v_proj": 3}}
    adopt(genome_copy, adapters.write(tmp_path / "a", factors, use_rslora=True, **patterns))
    merged = tiny.random_tensors()
    for name, scale in {query: 8 / 2, down: 8 / 3, value: 3 / 2}.items():
        a, b = factors[name]
        merged[f"{name}.weight"] = merged[f"{name}.weight"] + scale * b @ a
    model = load(genome_copy, "mine")
    ids = model.frame.encode_prompt(PROMPTS[0])
    np.testing.assert_allclose(logits(model, ids), reference.logits(merged, ids), atol=2e-4)
    assert np.abs(logits(model, ids) - logits(load(genome_copy), ids)).max() > 0.5
    rows = model.weights.layers[1].ffn.down.rows(np.array([3, 5]))
    np.testing.assert_allclose(rows, merged[f"{down}.weight"][[3, 5]], atol=1e-6)


MATRIX = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora = True is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"init_lora_weights": "pissa"}, "'pissa' changes the backbone"),
        ({"peft_type": "IA3"}, "'IA3', not LORA"),
        ({"r": 5}, "of rank 5"),
        ({"lora_alpha": "8"}, "must be a number"),
        ({"rank_pattern": {"(": 2}}, "regular expressions"),
        ({"extra_tensors": {"base_model.model.lm_head.lora_A.weight": MATRIX}}, "lm_head"),
        ({"extra_tensors": {"model.layers.0.mlp.up_proj.lora_A.weight": MATRIX}}, "and lora_B"),
        (
            {"extra_tensors": {"model.layers.0.mlp.up_proj.lora_A.weight": MATRIX + np.nan}},
            "finite",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(CmfjaxError, match=message):
        Adapter.read(adapters.write_random(tmp_path / "a", **changes))


def test_an_adapter_of_another_model_leaves_the_file_alone(genome, genome_copy, tmp_path):
    factors = {adapters.EVERY_QUERY[0]: (MATRIX, MATRIX)}
    with pytest.raises(CmfjaxError, match="was made for big/model"):
        adopt(
            genome_copy,
            adapters.write(tmp_path / "a", factors, base_model_name_or_path="big/model"),
        )
    assert genome_copy.read_bytes() == genome.read_bytes()


def test_the_record_is_validated_and_its_scales_are_fingerprinted(genome_copy, tmp_path):
    adopt(genome_copy, adapters.write_random(tmp_path / "a"))

    def change(edit):
        cmf.update_header(genome_copy, lambda header: edit(header["skills"][0]["lora"]))

    with pytest.raises(UnsupportedError, match="lora version 2"):
        change(lambda lora: lora.update(version=2))
    with pytest.raises(FormatError, match="shape"):
        change(lambda lora: lora["modules"][0].update(rank=5))
    with pytest.raises(FormatError, match="do not pair up"):
        change(lambda lora: lora["modules"].pop())
    before = fingerprint(cmf.open(genome_copy))["skills"]
    change(lambda lora: lora["modules"][0].update(scale=1.0))
    assert fingerprint(cmf.open(genome_copy))["skills"] != before


@pytest.mark.hub
@pytest.mark.transformers
def test_an_adapter_made_by_peft_on_smollm2(smollm2, tmp_path):
    try:
        import peft
        import torch
        from transformers import AutoModelForCausalLM
    except ImportError:
        peers.require(False, "peft is not installed; run `make test-peers`")
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        r=8,
        lora_alpha=4,
        target_modules="all-linear",
        use_rslora=True,
        rank_pattern={"v_proj": 4},
        alpha_pattern={r"layers\.1[0-9]\.mlp\.down_proj": 9},
    )
    backbone = AutoModelForCausalLM.from_pretrained(peers.SMOLLM2, dtype=torch.float32)
    theirs = peft.get_peft_model(backbone, settings).eval()
    for name, values in theirs.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(values, std=0.02)
    theirs.save_pretrained(tmp_path / "adapter")

    path = adopt(shutil.copy(smollm2, tmp_path), tmp_path / "adapter")
    lanes = Lanes(path)
    ids = lanes.frame.encode_prompt(PROMPTS[1])
    with torch.no_grad():
        expected = theirs(torch.tensor([ids])).logits[0].numpy()
    del theirs, backbone
    error, effect = (np.abs(logits(lanes.lane(s), ids) - expected).max() for s in ("mine", None))
    print(f"largest difference from peft: {error:.2g} with the adapter, {effect:.2g} without")
    assert error < 2e-3 < 0.5 < effect
    assert genome_verify(smollm2, path)["pass"]
    decisions = lanes.decide(PROMPTS, "backbone") + lanes.decide(PROMPTS[:1], "mine")
    g2 = check_identity(Lanes(smollm2), lanes, [*PROMPTS, PROMPTS[0]], decisions, 4, rows=1)
    assert (g2["g2_pass"], g2["b_backbone_bit_identical"], g2["differing_indices"]) == (
        True,
        3,
        [3],
    )


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_an_adapter_of_a_multimodal_model_from_unsloth_is_read(tmp_path, prefix):
    from safetensors.numpy import save_file

    config = '{"peft_type": "LORA", "r": 2, "lora_alpha": 4, "unsloth_training_method": "lora"}'
    (tmp_path / "adapter_config.json").write_text(config)
    key, values = f"base_model.model.{prefix}.layers.1.self_attn.q_proj", np.ones((2, 2), "f4")
    factors = {f"{key}.lora_{name}.weight": values for name in "AB"}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    assert [*Adapter.read(tmp_path).modules] == ["model.layers.1.self_attn.q_proj"]
