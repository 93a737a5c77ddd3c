import json
import shutil

import jax
import numpy as np
import pytest

from cmfjax import trace
from cmfjax.model import convert, forward, load, trace_model
from cmfjax.model.inspect import tracing
from cmfjax.model.inspect.tracing import first_divergence
from tests.support import edits, peers, reference, tiny

TOKENS = list(range(20, 32))
DENSE_FAULTS = {
    "model.embed_tokens.weight": (0, "embedding"),
    "model.layers.1.input_layernorm.weight": (1, "attn_norm"),
    "model.layers.1.self_attn.q_proj.weight": (1, "qkv_matmul"),
    "model.layers.1.self_attn.k_proj.weight": (1, "qkv_matmul"),
    "model.layers.1.self_attn.v_proj.weight": (1, "qkv_matmul"),
    "model.layers.1.self_attn.o_proj.weight": (1, "attn_out"),
    "model.layers.1.post_attention_layernorm.weight": (1, "ffn_norm"),
    "model.layers.1.mlp.gate_proj.weight": (1, "ffn_gate"),
    "model.layers.1.mlp.up_proj.weight": (1, "ffn_up"),
    "model.layers.1.mlp.down_proj.weight": (1, "ffn_out"),
    "model.norm.weight": (None, "final_norm"),
    "lm_head.weight": (None, "lm_head"),
}


def locate_fault(path, tensor, tmp_path):
    faulty = shutil.copy(path, tmp_path / "faulty.cmf")
    edits.tensor_bytes(faulty, tensor).view("<f4")[:] *= 1.001
    first = first_divergence(load(path), load(faulty), TOKENS)
    return first["layer"], first["stage"]


@pytest.mark.parametrize("tensor", DENSE_FAULTS)
def test_a_planted_fault_is_found_at_its_layer_and_stage(genome, tmp_path, tensor):
    assert locate_fault(genome, tensor, tmp_path) == DENSE_FAULTS[tensor]


@pytest.mark.parametrize(
    ("family", "faults"),
    [
        (
            "qwen2-moe",
            {
                "self_attn.v_proj.bias": "qkv_bias",
                "mlp.gate.weight": "moe_router",
                "mlp.shared_expert.up_proj.weight": "moe_ffn_out",
            },
        ),
        (
            "gemma3",
            {
                "self_attn.q_norm.weight": "q_post_rope",
                "self_attn.k_norm.weight": "k_post_rope",
                "post_attention_layernorm.weight": "post_attn_residual",
                "post_feedforward_layernorm.weight": "post_ffn_residual",
            },
        ),
    ],
)
def test_faults_in_weights_that_only_some_families_have(shared, tmp_path, family, faults):
    convert(shared / "hf" / family, tmp_path / "m.cmf", "f32")
    for leaf, stage in faults.items():
        assert locate_fault(tmp_path / "m.cmf", f"model.layers.1.{leaf}", tmp_path) == (1, stage)


def test_the_command_writes_the_chosen_stages_layers_and_route(taught, tmp_path, cli):
    prompt = tiny.parcel(502)
    for route in ("backbone", "auto"):
        options = ["--save-tensor", "Layer_Output, lm_head", "--layers", "1-2", "--route", route]
        assert (
            cli(
                "trace", taught.path, "-p", prompt, *options, "--save-tensor-dir", tmp_path / route
            ).code
            == 0
        )
    written = sorted(
        str(path.relative_to(tmp_path / "auto")) for path in (tmp_path / "auto").rglob("*.*")
    )
    assert written == [
        "layer-1/post_ffn_residual.bin",
        "layer-2/post_ffn_residual.bin",
        "lm_head.bin",
        "trace.json",
    ]
    sidecar = json.loads((tmp_path / "auto/trace.json").read_text())
    ids = load(taught.path).frame.encode_prompt(prompt)
    assert (sidecar["route"], sidecar["token_ids"], sidecar["precision"]) == (
        "parcels",
        ids,
        "highest",
    )
    assert (sidecar["backend"], sidecar["stages"][-1]["shape"]) == (
        jax.default_backend(),
        [1, len(ids), tiny.VOCAB],
    )
    layer, values = trace.read_tensor(tmp_path / "backbone/layer-1/post_ffn_residual.bin")
    np.testing.assert_allclose(
        values, reference.hidden_states(tiny.random_tensors(), ids)[layer].ravel(), atol=1e-4
    )
    assert trace.diff(tmp_path / "backbone", tmp_path / "auto")["first_divergence"]["layer"] == 2


def test_taps_leave_no_mark_on_the_compiled_forward(genome, monkeypatch):
    model = load(genome)

    def program():
        jax.clear_caches()
        return (
            jax.jit(forward, static_argnums=0)
            .lower(model.config, model.weights, np.array([TOKENS]))
            .as_text()
        )

    with_taps = program()
    monkeypatch.setattr("cmfjax.trace.taps.tap", lambda stage, value, layer=None: value)
    assert program() == with_taps
    jax.clear_caches()


def test_a_capture_that_changes_the_logits_says_so(genome, tmp_path, monkeypatch):
    offsets = iter([0.0, 0.5])
    monkeypatch.setattr(tracing, "forward", lambda *args: forward(*args) + next(offsets))
    sidecar = trace_model(load(genome), TOKENS, tmp_path / "t", stages=["lm_head"])
    assert sidecar["capture_changed_logits"]
    assert sidecar["capture_max_abs_diff"] == pytest.approx(0.5, abs=1e-4)
    assert "capturing changed the logits" in trace.diff(tmp_path / "t", tmp_path / "t")["notes"][0]


def diff_against_transformers(cli, source, converted, folder, *tolerance):
    options = ["-p", "Count from 1 and keep going until told to stop.", "--save-tensor-dir"]
    assert cli("trace-transformers", source, *options, folder / "theirs").code == 0
    assert cli("trace", converted, *options, folder / "ours").code == 0
    return cli("diff", folder / "theirs", folder / "ours", *tolerance, "--json").json


@pytest.mark.transformers
@pytest.mark.parametrize(
    "family", ["mistral-window", "qwen3-yarn", "qwen2-moe", "gemma2", "gemma3"]
)
def test_every_stage_matches_transformers(shared, tmp_path, cli, family):
    convert(shared / "hf" / family, tmp_path / "m.cmf", "f32")
    report = diff_against_transformers(
        cli, shared / "hf" / family, tmp_path / "m.cmf", tmp_path, "--atol", 1e-4
    )
    assert report["first_divergence"] is None
    assert len(report["stages"]) > 30


@pytest.mark.hub
@pytest.mark.transformers
def test_smollm2_has_no_divergence_from_transformers(smollm2, tmp_path, cli):
    report = diff_against_transformers(
        cli, peers.SMOLLM2, smollm2, tmp_path, "--atol", 2e-3, "--rtol", 1e-4
    )
    assert report["first_divergence"] is None
    assert len(report["stages"]) == 30 * 16 + 3
