import numpy as np
import pytest

from tests.support import tiny


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope' is not implemented"),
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
