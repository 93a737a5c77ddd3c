"""Every family against transformers and peft."""

import json

import jax
import numpy as np
import pytest

from cmfjax.data import Conversation
from cmfjax.engine.scoring import score_replies
from cmfjax.errors import UnsupportedError
from cmfjax.model import convert, export, forward, generate, load
from cmfjax.model.packing import Example
from cmfjax.skills.ffn.record import append_ffn_skill
from cmfjax.skills.lora.adapter import Adapter, append_adapter
from cmfjax.skills.tuning.training import Recipe, train_skill
from cmfjax.training import Bounds
from tests.support import peers, templates, tiny
from tests.support.families import FAMILIES, IDS, SIZES, add_random_skill, logits_of, saved

pytestmark = pytest.mark.transformers


def ours(folder):
    convert(folder, folder / "m.cmf")
    model = load(folder / "m.cmf")
    return jax.jit(forward, static_argnums=0)(model.config, model.weights, IDS)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_transformers_and_exports_back(tmp_path, family):
    from transformers import AutoModelForCausalLM

    expected = logits_of(saved(tmp_path, family))
    np.testing.assert_allclose(ours(tmp_path), expected, atol=1e-4)
    export(tmp_path / "m.cmf", tmp_path / "back")
    back, info = AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(info.values())
    np.testing.assert_allclose(logits_of(back), expected, atol=1e-4)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "phi3"])
def test_it_learns(tmp_path, family):
    saved(tmp_path, family)
    convert(tmp_path, tmp_path / "m.cmf")
    model, task = load(tmp_path / "m.cmf"), [Example([5, n], [7, 2]) for n in range(8, 12)]
    recipe = Recipe(
        range(model.config.layers - 1, model.config.layers),
        6,
        1e-2,
        4,
        1,
        0.0,
        Bounds(-1, 100),
        6,
        0,
    )
    params = train_skill(model, task, task[:1], task[:1], recipe).params
    append_ffn_skill(tmp_path / "m.cmf", "ok", params, model.frame.contract, {})
    before, after = (score_replies(load(tmp_path / "m.cmf", s), task).loss for s in (None, "ok"))
    assert after.mean() < before.mean() - 0.1


def skill_logits(path, skill):
    model = load(path, skill)
    return jax.jit(forward, static_argnums=0)(model.config, model.weights, IDS)


def assert_peft_agrees(folder, model):
    import peft

    add_random_skill(path := folder / "m.cmf")
    expected = skill_logits(path, "random")
    assert np.abs(expected - logits_of(model)).max() > 0.05
    export(path, folder / "peft", "random", general=["hi"], format="peft", allow_inactive=True)
    adapted = peft.PeftModel.from_pretrained(model, folder / "peft")
    np.testing.assert_allclose(logits_of(adapted), expected, atol=2e-4)
    append_adapter(path, "back", Adapter.read(folder / "peft"), "cmf-im-v1", {})
    np.testing.assert_allclose(skill_logits(path, "back"), expected, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_attaches_the_whole_of_an_exported_adapter(tmp_path, family):
    model = saved(tmp_path, family)
    convert(tmp_path, tmp_path / "m.cmf")
    assert_peft_agrees(tmp_path, model)


@pytest.mark.parametrize("family", peers.FAMILIES)
def test_and_so_for_the_reference_models(shared, tmp_path, family):
    from transformers import AutoModelForCausalLM

    folder = shared / "hf" / family
    convert(folder, tmp_path / "m.cmf")
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()
    assert_peft_agrees(tmp_path, model)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_the_text_model_of_a_multimodal_one_converts_and_keeps_its_names(tmp_path, family):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    if family == "gemma4":
        vision = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text = SIZES | FAMILIES[f"{family}_text"]
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=sizes | vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(tiny.tokenizer_json(), "utf-8")
    np.testing.assert_allclose(ours(tmp_path), logits_of(model), atol=1e-4)
    assert_peft_agrees(tmp_path, model)


@pytest.mark.parametrize("block", [None, [8, 32]])
def test_fp8_weights_are_widened_with_their_scales(tmp_path, block):
    import torch
    from safetensors.torch import save_file

    model, stored = saved(tmp_path, "phi3"), {}
    for name, values in model.state_dict().items():
        if not name.endswith("proj.weight"):
            stored[name] = values
            continue
        rows, columns = block or values.shape
        scales = torch.rand(-(-len(values) // rows), -(-values.shape[1] // columns)) / 50 + 0.01
        spread = torch.kron(scales, torch.ones(rows, columns))[: len(values), : values.shape[1]]
        stored[name] = (values / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales if block else scales[0, 0].bfloat16()
        stored[name.replace("weight", "activation_scale")] = torch.ones(())
        values.copy_(stored[name].float() * (spread if block else spread.bfloat16()))
    save_file(stored, tmp_path / "model.safetensors")
    quantised = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | quantised))
    np.testing.assert_allclose(ours(tmp_path), logits_of(model), atol=1e-4)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [({"layer_types": ["mamba", "attention"]}, "Mamba"), ({"num_local_experts": 2}, "experts")],
)
def test_granites_other_layers_are_refused_by_name(tmp_path, setting, cause):
    config = saved(tmp_path, "granitemoehybrid").config.to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | setting))
    with pytest.raises(UnsupportedError, match=cause):
        ours(tmp_path)


@pytest.mark.hub
def test_granites_greedy_replies_are_those_of_transformers(tmp_path):
    import torch
    import transformers

    model = load(peers.converted(peers.GRANITE, tmp_path / "m.cmf"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(peers.GRANITE)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(peers.GRANITE, dtype=torch.float32)
    texts = {"Why is the sky blue?": None, "Weather in Oslo?": [templates.WEATHER]}
    chats = [(templates.messages(("user", text)), tools) for text, tools in texts.items()]
    prompts = [model.frame.encode_prompt(Conversation.of(*chat)) for chat in chats]
    for (chat, tools), ids, reply in zip(chats, prompts, generate(model, prompts, 28), strict=True):
        framed = tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True)
        assert ids == framed["input_ids"]
        wanted = theirs.generate(torch.tensor([ids]), max_new_tokens=28, do_sample=False)
        assert reply == wanted[0, len(ids) :].tolist()
    [call] = model.frame.answer(reply, Conversation.of(*chats[1])).tool_calls
    assert json.loads(call.arguments)["city"] == "Oslo"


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
    np.testing.assert_allclose(ours(tmp_path), logits_of(model), atol=1e-4)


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
