import importlib
import json

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.model import convert, export, forward, load
from tests.support import peers, tiny

PARCEL = tiny.parcel(502)


def test_a_backbone_survives_export_in_shards(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module("cmfjax.exporting.folder"), "_SHARD_BYTES", 100_000)
    convert(checkpoint, tmp_path / "a.cmf", "bf16")
    assert export(tmp_path / "a.cmf", tmp_path / "hf")["dtype"] == "bf16"
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > 2
    convert(tmp_path / "hf", tmp_path / "b.cmf")
    before, after = cmf.open(tmp_path / "a.cmf"), cmf.open(tmp_path / "b.cmf")
    assert before.header["arch"] == after.header["arch"]
    assert all(before.raw(name).tobytes() == after.raw(name).tobytes() for name in before.tensors)


def test_a_merged_export_says_that_the_gates_do_not_apply(taught, tmp_path, cli):
    general = tiny.write_jsonl(tmp_path / "g.jsonl", [f"why {n}" for n in range(9)])
    command = [
        "export",
        taught.path,
        "--skill",
        "parcels",
        "--general",
        general,
        "--out",
        tmp_path / "hf",
    ]
    said = cli(*command).out
    assert "G2 and G3 do not apply" in said
    assert "agrees with the backbone's at 0." in said
    assert said.partition(": ")[2] in (tmp_path / "hf/README.md").read_text()
    assert cli(*command).code == 2


def transformers_logits(folder, ids):
    import torch
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values())
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.transformers
@pytest.mark.parametrize("family", peers.FAMILIES)
def test_transformers_loads_every_family(shared, tmp_path, family):
    convert(shared / "hf" / family, tmp_path / "m.cmf", "f32")
    export(tmp_path / "m.cmf", tmp_path / "hf")
    ids = load(tmp_path / "m.cmf").frame.encode_prompt(
        tiny.read_jsonl(shared / "hf/prompts.jsonl")[2]["prompt"]
    )
    expected = np.load(shared / "hf" / family / "logits.npy")[2, 0]
    np.testing.assert_allclose(transformers_logits(tmp_path / "hf", ids)[-1], expected, atol=1e-4)


@pytest.mark.transformers
def test_transformers_runs_a_merged_skill_in_its_own_frame(taught, tmp_path):
    import transformers

    export(taught.path, tmp_path / "hf", "parcels", general=["why"])
    tokenizer, skill = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"),
        load(taught.path, "parcels"),
    )
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": PARCEL}], add_generation_prompt=True
    )["input_ids"]
    assert ids == skill.frame.encode_prompt(PARCEL)
    logits = transformers_logits(tmp_path / "hf", ids)
    np.testing.assert_allclose(
        logits, forward(skill.config, skill.weights, np.array([ids]))[0], atol=1e-3
    )
    assert tokenizer.decode(logits[-1].argmax()) == "n"


@pytest.mark.transformers
@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    ],
    ids=json.dumps,
)
def test_rope_scaling_matches_transformers_at_position_100(tmp_path, scaling):
    folder, ids = (
        tiny.write_checkpoint(tmp_path / "hf", {"rope_scaling": scaling}),
        list(range(3, 104)),
    )
    convert(folder, tmp_path / "m.cmf")
    model = load(tmp_path / "m.cmf")
    ours = forward(model.config, model.weights, np.array([ids]))[0, 100]
    np.testing.assert_allclose(ours, transformers_logits(folder, ids)[100], atol=1e-3)
