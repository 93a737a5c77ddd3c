"""Tiny models that transformers builds and saves itself."""

import jax
import numpy as np
import pytest

from cmfjax.engine.scoring import score_replies
from cmfjax.model import convert, export, forward, load
from cmfjax.model.packing import Example
from cmfjax.skills.ffn.record import append_ffn_skill
from cmfjax.skills.tuning.training import Recipe, train_skill
from cmfjax.training import Bounds
from tests.support import tiny

pytestmark = pytest.mark.transformers
IDS = np.random.default_rng(0).integers(3, tiny.VOCAB, (1, 12))
SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": tiny.VOCAB, "max_position_embeddings": 256,
    "pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0] * 3}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
MINISTRAL3 = {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.1}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 6},
    "smollm3": {"no_rope_layer_interval": 2},
    "phi3": {"sliding_window": 6},
    "phi3 as Phi-4 mini": {
        "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE,
        "original_max_position_embeddings": 64, "tie_word_embeddings": True,
    },
    "granite": {
        "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
    },
    "olmo2": {},
    "olmo3": MIXED | {"rope_scaling": YARN},
    "ministral": MIXED | {"head_dim": 8},
    "ministral3": {"head_dim": 8, "rope_parameters": YARN | MINISTRAL3},
}  # fmt: skip


def saved(folder, family, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for values in model.parameters():
        values.normal_(float(values.ndim == 1), 0.2)
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tiny.tokenizer_json(), "utf-8")
    return model


def theirs(model):
    import torch

    return model(torch.tensor(IDS)).logits.detach().numpy()


def ours(folder):
    convert(folder, folder / "m.cmf")
    model = load(folder / "m.cmf")
    return jax.jit(forward, static_argnums=0)(model.config, model.weights, IDS)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_transformers_and_exports_back(tmp_path, family):
    from transformers import AutoModelForCausalLM

    expected = theirs(saved(tmp_path, family.split()[0], **FAMILIES[family]))
    np.testing.assert_allclose(ours(tmp_path), expected, atol=1e-4)
    export(tmp_path / "m.cmf", tmp_path / "back")
    back, info = AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(info.values())
    np.testing.assert_allclose(theirs(back), expected, atol=1e-4)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "phi3"])
def test_it_learns(tmp_path, family):
    saved(tmp_path, family.split()[0], **FAMILIES[family])
    convert(tmp_path, tmp_path / "m.cmf")
    model, task = load(tmp_path / "m.cmf"), [Example([5, n], [7, 2]) for n in range(8, 12)]
    recipe = Recipe(range(1, 2), 6, 1e-2, 4, 1, 0.0, Bounds(-1, 100), 6, 0)
    params = train_skill(model, task, task[:1], task[:1], recipe).params
    append_ffn_skill(tmp_path / "m.cmf", "ok", params, model.frame.contract, {})
    before, after = (score_replies(load(tmp_path / "m.cmf", s), task).loss for s in (None, "ok"))
    assert after.mean() < before.mean() - 0.1


@pytest.mark.parametrize("layout", ["head only", "base model", "pickled"])
def test_other_layouts_of_a_tied_model_convert(tmp_path, layout):
    import torch
    from safetensors.torch import load_file, save_file

    model, path = saved(tmp_path, "llama", tie_word_embeddings=True), tmp_path / "model.safetensors"
    tensors = {name: values.clone() for name, values in load_file(path).items()}
    path.unlink()
    if layout == "pickled":
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    elif layout == "base model":
        save_file({name.removeprefix("model."): t for name, t in tensors.items()}, path)
    else:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
        save_file(tensors, path)
    np.testing.assert_allclose(ours(tmp_path), theirs(model), atol=1e-4)


def test_the_models_repetition_penalty_is_applied_when_sampling_and_exported(tmp_path):
    import torch

    from cmfjax._io.files import read_json
    from cmfjax.model import Sampling
    from cmfjax.routing import Lanes

    model = saved(tmp_path, "llama", tie_word_embeddings=True)
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 5.0}')
    convert(tmp_path, tmp_path / "m.cmf")
    lanes, texts = Lanes(tmp_path / "m.cmf"), []
    ids = torch.tensor([lanes.frame.encode_prompt("who wrote Hamlet")])
    for penalty, sampling in ((5.0, Sampling(top_k=1)), (1.0, Sampling(temperature=0))):
        wanted = model.generate(ids, max_new_tokens=24, repetition_penalty=penalty)
        [reply] = lanes.run("who wrote Hamlet", 24, sampling=sampling, key=jax.random.key(0))
        assert reply.text == lanes.frame.decode(wanted[0, ids.shape[1] :].tolist())
        texts.append(reply.text)
    assert texts[0] != texts[1]
    export(tmp_path / "m.cmf", tmp_path / "back")
    assert read_json(tmp_path / "back/generation_config.json")["repetition_penalty"] == 5
