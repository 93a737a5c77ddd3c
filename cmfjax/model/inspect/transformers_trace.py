"""The same stages from a transformers model, as a reference for a port. Needs torch."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

from cmfjax import trace
from cmfjax._io.files import Json, StrPath
from cmfjax.errors import UnsupportedError
from cmfjax.trace.folder import check_destination

Record = Callable[[str, Any], None]


def load_transformers(model: StrPath) -> Any:
    try:
        import torch
        import transformers
    except ImportError:
        raise UnsupportedError("this needs PyTorch; run `pip install torch transformers`") from None
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


def trace_transformers(
    model: Any,
    token_ids: Sequence[int],
    folder: StrPath,
    *,
    stages: Collection[str] = trace.STAGES,
    layers: Collection[int] | None = None,
    overwrite: bool = False,
) -> Json:
    """Like `trace_model`, for a `...ForCausalLM` that was loaded with eager attention."""
    import torch

    check_destination(folder, overwrite)
    if model.config._attn_implementation != "eager":
        raise UnsupportedError('load the model with attn_implementation="eager" to trace it')
    captured, decoder = trace.Capture(), model.model
    wanted = {"input_layernorm", "mlp", *(f"self_attn.{part}_proj" for part in "qkv")}
    if not all(wanted <= dict(layer.named_modules()).keys() for layer in decoder.layers):
        raise UnsupportedError(f"transformers' {type(model).__name__} does not have our stages")

    def record(layer: int | None, stage: str, value: Any) -> None:
        if stage in stages and (layer is None or layers is None or layer in layers):
            captured.calls[layer, stage] = [value.float().cpu().numpy().copy()]

    with torch.inference_mode(), ExitStack() as hooks:
        _on_input(hooks, decoder.layers[0], partial(record, 0, "embedding"))
        for index, layer in enumerate(decoder.layers):
            _watch_layer(hooks, layer, partial(record, index))
        _watch_attention_weights(hooks, decoder.layers[0].self_attn, record)
        _on_output(hooks, decoder.norm, partial(record, None, "final_norm"))
        record(None, "lm_head", model(torch.tensor([list(token_ids)], device=model.device)).logits)
    details = {
        "token_ids": list(token_ids),
        "backend": f"torch-{model.device.type}",
        "precision": torch.get_float32_matmul_precision(),
    }
    return trace.save(captured, folder, details, overwrite=overwrite)


def _on_input(hooks: ExitStack, module: Any, receive: Callable[[Any], None]) -> None:
    hooks.enter_context(module.register_forward_pre_hook(lambda _, args: receive(args[0])))


def _on_output(hooks: ExitStack, module: Any, receive: Callable[[Any], None]) -> None:
    hooks.enter_context(module.register_forward_hook(lambda _, args, output: receive(output)))


def _watch_layer(hooks: ExitStack, layer: Any, record: Record) -> None:
    import torch

    attention, mlp = layer.self_attn, layer.mlp
    ffn_norm = getattr(layer, "pre_feedforward_layernorm", layer.post_attention_layernorm)

    def project(normed: Any) -> None:
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        record("attn_norm", normed)
        record("qkv_matmul", torch.cat([normed @ part.weight.T for part in parts], -1))
        if attention.q_proj.bias is not None:
            record("qkv_bias", torch.cat([part(normed) for part in parts], -1))

    def route(output: Any) -> None:
        record("moe_router", output[1][None])
        record("moe_router_indices", output[2][None])

    _on_output(hooks, layer.input_layernorm, project)
    inputs = {"attention": attention.o_proj, "post_attn_residual": ffn_norm}
    outputs = {"attn_out": attention.o_proj, "ffn_norm": ffn_norm, "post_ffn_residual": layer}
    if hasattr(mlp, "experts"):
        _on_output(hooks, mlp.gate, route)
        outputs["moe_ffn_out"] = mlp
    else:
        inputs["ffn_swigl"] = mlp.down_proj
        outputs |= {
            "ffn_gate": mlp.gate_proj,
            "ffn_up": mlp.up_proj,
            "ffn_silu": mlp.act_fn,
            "ffn_out": mlp,
        }
    for stage, module in inputs.items():
        _on_input(hooks, module, partial(record, stage))
    for stage, module in outputs.items():
        _on_output(hooks, module, partial(record, stage))


def _watch_attention_weights(
    hooks: ExitStack, attention: Any, record: Callable[[int, str, Any], None]
) -> None:
    """Rotated queries and keys pass through no module, only through this function."""
    source = sys.modules[type(attention).__module__]
    attend = source.eager_attention_forward

    def watched(module: Any, query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        output, shares = attend(module, query, key, *args, **kwargs)
        keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        record(module.layer_idx, "q_post_rope", query.transpose(1, 2))
        record(module.layer_idx, "k_post_rope", key.transpose(1, 2))
        record(module.layer_idx, "attn_scores", query @ keys.transpose(2, 3) * module.scaling)
        record(module.layer_idx, "attn_softmax", shares)
        return output, shares

    hooks.enter_context(mock.patch.object(source, "eager_attention_forward", watched))
