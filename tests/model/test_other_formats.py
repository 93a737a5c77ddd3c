"""Exports for peft and llama.cpp, and the bfloat16 path."""

import os
import stat

import gguf
import jax
import numpy as np
import pytest

from cmfjax.model import bf16_compute, export, forward, load
from cmfjax.skills.lora.adapter import Adapter, append_adapter
from tests.support import adapters, tiny

TOKENS = np.arange(3, 15)[None]


@pytest.fixture
def adapted(genome_copy, tmp_path):
    adapter = Adapter.read(adapters.write_random(tmp_path / "adapter"))
    append_adapter(genome_copy, "mine", adapter, "cmf-im-v1", {})
    export(
        genome_copy, tmp_path / "peft", "mine", general=["hi"], format="peft", allow_inactive=True
    )
    return adapter


def test_an_exported_adapter_reads_back_and_others_may_read_it(adapted, tmp_path):
    again = Adapter.read(tmp_path / "peft")
    for name, module in adapted.modules.items():
        np.testing.assert_equal(vars(again.modules[name]), vars(module))
    umask = os.umask(0)
    os.umask(umask)
    assert (
        stat.S_IMODE((tmp_path / "peft/adapter_model.safetensors").stat().st_mode) == 0o666 & ~umask
    )


@pytest.mark.transformers
def test_peft_runs_an_exported_adapter_as_we_do(adapted, checkpoint, genome_copy, tmp_path):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "peft")(torch.tensor(TOKENS)).logits
    ours = load(genome_copy, "mine")
    np.testing.assert_allclose(
        forward(ours.config, ours.weights, TOKENS), theirs.detach(), atol=2e-3
    )


def test_a_gguf_pairs_neighbouring_dimensions_of_each_head(genome, tmp_path, cli):
    assert cli("export", genome, "--out", tmp_path / "out", "--format", "gguf").code == 0
    reader, source = gguf.GGUFReader(tmp_path / "out/model.gguf"), tiny.random_tensors()
    stored = {tensor.name: tensor.data for tensor in reader.tensors}
    assert len(stored) == len(source)
    keys = source["model.layers.1.self_attn.k_proj.weight"]
    np.testing.assert_array_equal(stored["blk.1.attn_k.weight"][[0, 1, 2, 17]], keys[[0, 8, 1, 24]])
    assert reader.get_field("tokenizer.ggml.tokens").contents(2) == "<|im_end|>"
    assert (
        "one LoRA skill" in cli("export", genome, "--out", tmp_path / "p", "--format", "peft").err
    )


def test_bf16_holds_half_the_bytes_and_multiplies_bfloat16(genome):
    with bf16_compute():
        model = load(genome)
    assert 2 * model.weights.head.weight.nbytes == load(genome).weights.head.weight.nbytes
    program = (
        jax.jit(forward, static_argnums=0).lower(model.config, model.weights, TOKENS).as_text()
    )
    head = f"(tensor<12x64xbf16>, tensor<{tiny.VOCAB}x64xbf16>) -> tensor<12x{tiny.VOCAB}xf32>"
    assert head in program


def test_running_in_another_precision_than_was_gated_warns(taught, cli):
    command = ("run", taught.path, "-p", tiny.parcel(503), "-n", 4)
    rounded = cli(*command, "--precision", "bf16")
    assert (rounded.out, "gated with precision highest" in rounded.err) == ("s\n", True)
    assert "warning" not in cli(*command).err
    assert cli(*command, "--precision", "f8").code == 2
