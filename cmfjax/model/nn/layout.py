"""Which tensors a model has and their shapes, so that every tensor is accounted for."""

from collections.abc import Collection, Mapping

from cmfjax.errors import FormatError, UnsupportedError
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.kinds import CONVOLUTION, LayerKind
from cmfjax.model.nn.names import SCALE, tensor_names
from cmfjax.model.nn.weights import Attention, Convolution, Delta, TokenBranch

Shapes = dict[str, tuple[int, ...]]
EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SENTENCEPIECE = "tokenizer.model"
"""That file's bytes, which are kept for exports."""


def is_unused(name: str) -> bool:
    """These do not affect the result: draft heads, a second tokenizer, cached RoPE tables."""
    return name.startswith(("model.mtp.", SENTENCEPIECE)) or name.endswith("rotary_emb.inv_freq")


def check_tensors(config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]) -> None:
    expected: Shapes = {EMBEDDING: (config.vocab, config.hidden), FINAL_NORM: (config.hidden,)}
    if HEAD in shapes or not config.tied:
        expected[HEAD] = expected[EMBEDDING]
    if config.moe and config.moe.experts > len(shapes):
        raise FormatError(f"the model has too few tensors for {config.moe.experts} experts")
    _check_present(expected, shapes)
    for index, kind in enumerate(config.kinds):
        prefix = f"model.layers.{index}."
        own = _layer_shapes(config, kind, shapes, prefix)
        layer = {prefix + name: shape for name, shape in own.items()}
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
    config: ModelConfig, kind: LayerKind, present: Mapping[str, tuple[int, ...]], prefix: str
) -> Shapes:
    hidden, moe = config.hidden, config.moe
    if kind.attends:
        shapes = _attention_shapes(config, kind, present, prefix)
    else:
        shapes = _recurrent_shapes(config, kind)
    if width := config.token_width:
        shapes |= _named(
            TokenBranch,
            table=(config.vocab, width),
            from_embedding=(width, hidden),
            gate=(width, hidden),
            out=(hidden, width),
            embedding_norm=(width,),
            out_norm=(hidden,),
        )
    if prefix + SCALE in present:
        shapes[SCALE] = (1,)
    norms = ["input_layernorm", "post_attention_layernorm"]
    if prefix + "pre_feedforward_layernorm.weight" in present:
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    elif prefix + "post_feedforward_layernorm.weight" in present:
        norms = ["post_attention_layernorm", "post_feedforward_layernorm"]
    shapes |= {f"{norm}.weight": (hidden,) for norm in norms}
    if moe is None or not has_experts(present, prefix + "mlp"):
        return shapes | _ffn_shapes("mlp", hidden, kind.ffn_width)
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


def _attention_shapes(
    config: ModelConfig, kind: LayerKind, present: Mapping[str, tuple[int, ...]], prefix: str
) -> Shapes:
    queries = config.heads * kind.head_dim
    widths = {"q": queries * (1 + config.gates_attention)}
    if kind.borrows is None:
        is_one = config.keys_as_values and kind.window is None
        widths |= dict.fromkeys("k" if is_one else "kv", kind.keys_width)
    shapes = _named(Attention, out=(config.hidden, queries))
    shapes |= _named(Attention, **{part: (n, config.hidden) for part, n in widths.items()})
    if prefix + "self_attn.q_proj.bias" in present and len(widths) == 3:
        shapes |= {f"self_attn.{part}_proj.bias": (n,) for part, n in widths.items()}
    if q_norm := present.get(prefix + "self_attn.q_norm.weight"):
        sizes = widths if q_norm == (queries,) else dict.fromkeys(widths, kind.head_dim)
        shapes |= _named(Attention, **{f"{x}_norm": (n,) for x, n in sizes.items() if x != "v"})
    return shapes


def _recurrent_shapes(config: ModelConfig, kind: LayerKind) -> Shapes:
    hidden, delta = config.hidden, config.delta
    if kind.mixer == CONVOLUTION or delta is None:
        sides = {"into": (3 * hidden, hidden), "out": (hidden, hidden)}
        return _named(Convolution, **sides, taps=(hidden, 1, config.taps))
    channels, values = sum(delta.widths), delta.widths[-1]
    return _named(
        Delta,
        qkv=(channels, hidden),
        gate=(values, hidden),
        decay=(delta.heads, hidden),
        rate=(delta.heads, hidden),
        out=(hidden, values),
        taps=(channels, 1, config.taps),
        decay_bias=(delta.heads,),
        log_decay_scale=(delta.heads,),
        norm=(delta.value_dim,),
    )


def _named(part: type, **shapes: tuple[int, ...]) -> Shapes:
    return {tensor_names(part)[field]: shape for field, shape in shapes.items()}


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
