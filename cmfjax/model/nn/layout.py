"""Which tensors a model has and their shapes, so that every tensor is accounted for."""

from collections.abc import Collection, Mapping

from cmfjax.errors import FormatError, UnsupportedError
from cmfjax.model.nn.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]
EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def is_unused(name: str) -> bool:
    """Draft heads and cached RoPE tables do not affect the result."""
    return name.startswith("model.mtp.") or name.endswith("rotary_emb.inv_freq")


def check_tensors(config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]) -> None:
    expected: Shapes = {EMBEDDING: (config.vocab, config.hidden), FINAL_NORM: (config.hidden,)}
    if HEAD in shapes or not config.tied:
        expected[HEAD] = expected[EMBEDDING]
    if config.moe and config.moe.experts > len(shapes):
        raise FormatError(f"the model has too few tensors for {config.moe.experts} experts")
    _check_present(expected, shapes)
    for index in range(config.layers):
        prefix = f"model.layers.{index}."
        layer = {prefix + k: shape for k, shape in _layer_shapes(config, shapes, prefix).items()}
        _check_present(layer, shapes)
        expected |= layer
    for name in shapes:
        if name not in expected and not is_unused(name):
            raise UnsupportedError(f"the tensor {name} is not part of any implemented model")


def _check_present(expected: Shapes, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in expected.items():
        if name not in shapes:
            raise FormatError(f"the model lacks the tensor {name}")
        if shapes[name] != shape:
            raise FormatError(
                f"tensor {name} has shape {list(shapes[name])}, "
                f"but the model's settings need {list(shape)}"
            )


def _layer_shapes(
    config: ModelConfig, present: Mapping[str, tuple[int, ...]], prefix: str
) -> Shapes:
    hidden, moe = config.hidden, config.moe
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    widths = {"q": queries, "k": keys, "v": keys}
    shapes: Shapes = {f"self_attn.{part}_proj.weight": (n, hidden) for part, n in widths.items()}
    shapes["self_attn.o_proj.weight"] = (hidden, queries)
    norms = ["input_layernorm", "post_attention_layernorm"]
    if prefix + "pre_feedforward_layernorm.weight" in present:
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    elif prefix + "post_feedforward_layernorm.weight" in present:
        norms = ["post_attention_layernorm", "post_feedforward_layernorm"]
    shapes |= {f"{norm}.weight": (hidden,) for norm in norms}
    if prefix + "self_attn.q_proj.bias" in present:
        shapes |= {f"self_attn.{part}_proj.bias": (n,) for part, n in widths.items()}
    if q_norm := present.get(prefix + "self_attn.q_norm.weight"):
        sizes = widths if q_norm == (queries,) else dict.fromkeys("qk", config.head_dim)
        shapes |= {f"self_attn.{part}_norm.weight": (sizes[part],) for part in "qk"}
    if moe is None or not has_experts(present, prefix + "mlp"):
        return shapes | _ffn_shapes("mlp", hidden, config.ffn_width)
    descriptor = (
        _descriptor_shapes(hidden, present, prefix + "mlp.experts.0") if moe.resonance else {}
    )
    if not moe.resonance or prefix + "mlp.gate.weight" in present:
        shapes["mlp.gate.weight"] = (moe.experts, hidden)
    for expert in range(moe.experts):
        shapes |= _ffn_shapes(f"mlp.experts.{expert}", hidden, moe.width)
        shapes |= {f"mlp.experts.{expert}.{leaf}": shape for leaf, shape in descriptor.items()}
    if moe.shared_width:
        shapes |= _ffn_shapes("mlp.shared_expert", hidden, moe.shared_width)
        if prefix + "mlp.shared_expert_gate.weight" in present:
            shapes["mlp.shared_expert_gate.weight"] = (1, hidden)
    return shapes


def has_experts(names: Collection[str], mlp: str) -> bool:
    return f"{mlp}.gate.weight" in names or f"{mlp}.experts.0.desc.mu" in names


def _descriptor_shapes(hidden: int, present: Mapping[str, tuple[int, ...]], expert: str) -> Shapes:
    shapes: Shapes = {"desc.mu": (hidden,)}
    if basis := present.get(f"{expert}.desc.u"):
        shapes["desc.u"] = (basis[0], hidden)
    return shapes | ({"desc.bias": (1,)} if f"{expert}.desc.bias" in present else {})


def _ffn_shapes(prefix: str, hidden: int, width: int) -> Shapes:
    return {
        f"{prefix}.gate_proj.weight": (width, hidden),
        f"{prefix}.up_proj.weight": (width, hidden),
        f"{prefix}.down_proj.weight": (hidden, width),
    }
