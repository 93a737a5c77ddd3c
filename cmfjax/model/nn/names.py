"""The name that a file gives each weight, after its layer's prefix."""

from cmfjax.model.nn.weights import Attention, Convolution, Delta, Ffn, TokenBranch

MATRICES: dict[type, dict[str, str]] = {
    Attention: {field: f"self_attn.{field[0]}_proj" for field in ("q", "k", "v", "out")},
    Convolution: {"into": "short_conv.in_proj", "out": "short_conv.out_proj"},
    Delta: {
        "qkv": "linear_attn.in_proj_qkv",
        "gate": "linear_attn.in_proj_z",
        "decay": "linear_attn.in_proj_a",
        "rate": "linear_attn.in_proj_b",
        "out": "linear_attn.out_proj",
    },
    TokenBranch: {
        "table": "per_layer_embedding",
        "from_embedding": "per_layer_model_projection",
        "gate": "per_layer_input_gate",
        "out": "per_layer_projection",
    },
    Ffn: {field: f"{field}_proj" for field in ("gate", "up", "down")},
}
"""Each is followed by `.weight`."""
VECTORS: dict[type, dict[str, str]] = {
    Attention: {"q_norm": "self_attn.q_norm.weight", "k_norm": "self_attn.k_norm.weight"},
    Convolution: {"taps": "short_conv.conv.weight"},
    Delta: {
        "taps": "linear_attn.conv1d.weight",
        "decay_bias": "linear_attn.dt_bias",
        "log_decay_scale": "linear_attn.A_log",
        "norm": "linear_attn.norm.weight",
    },
    TokenBranch: {
        "embedding_norm": "per_layer_projection_norm.weight",
        "out_norm": "post_per_layer_input_norm.weight",
    },
    Ffn: {},
}
SCALE = "layer_scalar"


def tensor_names(part: type) -> dict[str, str]:
    """By field."""
    return {field: f"{name}.weight" for field, name in MATRICES[part].items()} | VECTORS[part]
