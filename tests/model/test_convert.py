import json
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cmfjax import cmf
from cmfjax.model import convert
from tests.support import tiny


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "'dynamic' is not implemented"),
        ({"hidden_act": "relu"}, "'relu' is not implemented"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"intermediate_size": 32}, "gate_proj.weight has shape [96, 64]"),
        ({"hidden_size": "wide"}, "wrong type"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(cli, tmp_path, config, message):
    folder = tiny.write_checkpoint(tmp_path / "m", config)
    outcome = cli("convert", "--model", folder, "--quant", "f32", "--output", tmp_path / "m.cmf")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err
    assert not (tmp_path / "m.cmf").exists()


def test_a_tensor_that_would_be_ignored_is_refused_by_name(cli, tmp_path):
    name = "model.layers.0.self_attn.o_proj.bias"
    tensors = tiny.random_tensors() | {name: np.ones(tiny.HIDDEN, np.float32)}
    folder = tiny.write_checkpoint(tmp_path / "m", tensors=tensors)
    outcome = cli("convert", "--model", folder, "--output", tmp_path / "m.cmf")
    assert outcome.code == 2
    assert name in outcome.err


def trunk_of(folder):
    convert(folder, folder.with_suffix(".cmf"), "f32")
    return cmf.open(folder.with_suffix(".cmf"))


def test_shards_are_streamed_one_tensor_at_a_time(tmp_path):
    layer = {n: t for n, t in tiny.random_tensors().items() if ".layers.0." in n}
    layer |= {
        n: np.resize(t, [4096 if d == tiny.WIDTH else d for d in t.shape]) for n, t in layer.items()
    }
    outer = {n: t for n, t in tiny.random_tensors().items() if ".layers." not in n}
    shards = [outer] + [
        {n.replace(".0.", f".{i}."): t for n, t in layer.items()} for i in range(12)
    ]
    folder = tiny.write_checkpoint(
        tmp_path / "m", {"num_hidden_layers": 12, "intermediate_size": 4096}
    )
    (folder / "model.safetensors").unlink()
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number}.safetensors")
    weight_map = {
        name: f"model-{n}.safetensors" for n, shard in enumerate(shards) for name in shard
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    tracemalloc.start()
    try:
        file = trunk_of(folder)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert set(file.tensors) == set(weight_map)
    assert peak < 4 * max(t.nbytes for t in layer.values()) < file.path.stat().st_size / 8


def respelled(source, folder, config=None, tensors=None):
    config = config or json.loads((source / "config.json").read_text())
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return trunk_of(folder).trunk_sha256


@pytest.mark.parametrize("family", ["llama-rope-llama3", "qwen3-yarn"])
def test_the_older_spelling_of_rope_scaling_gives_the_same_model(shared, tmp_path, family):
    source = shared / "hf" / family
    config = json.loads((source / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling | {"type": scaling.pop("rope_type")},
    }
    assert respelled(source, tmp_path / "old", config) == respelled(source, tmp_path / "new")


def test_fused_expert_banks_are_split(shared, tmp_path):
    source = shared / "hf/qwen3-moe"
    tensors = load_file(source / "model.safetensors")
    for layer in range(2):
        bank = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{bank}.{e}.{p}_proj.weight") for e in range(4)])
            for p in ("gate", "up", "down")
        )
        tensors |= {
            f"{bank}.gate_up_proj": np.concatenate([gate, up], 1),
            f"{bank}.down_proj": down,
        }
    assert respelled(source, tmp_path / "fused", tensors=tensors) == respelled(
        source, tmp_path / "split"
    )


def test_a_multimodal_gemma_gives_its_language_model(shared, tmp_path):
    source = shared / "hf/gemma3"
    text = json.loads((source / "config.json").read_text())
    tensors = {f"language_model.{n}": t for n, t in load_file(source / "model.safetensors").items()}
    tensors["vision_tower.patches.weight"] = np.ones(3, np.float32)
    nested = {"model_type": "gemma3", "text_config": text, "pad_token_id": text["pad_token_id"]}
    assert respelled(source, tmp_path / "both", nested, tensors) == respelled(
        source, tmp_path / "text"
    )


def test_a_pinned_revision_reaches_the_hub(checkpoint, tmp_path, monkeypatch, cli):
    asked = []

    def download(name, file="", *, revision, **_):
        asked.append((name, revision))
        return checkpoint / file

    for function in ("hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(f"huggingface_hub.{function}", download)
    flags = ("--model", "some/model@v2", "--out", tmp_path / "m.cmf")
    assert cli("convert", *flags).code == 0
    # The hub's cache names a folder for its commit, and the weights come from that commit.
    assert (asked[0], set(asked[1:])) == (("some/model", "v2"), {("some/model", checkpoint.name)})
