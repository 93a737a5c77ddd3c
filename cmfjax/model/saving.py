"""From arrays back to a file: the inverse of loading."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cmfjax
from cmfjax import cmf
from cmfjax._io.files import Json, StrPath
from cmfjax.cmf.directory import is_trunk
from cmfjax.errors import InputError
from cmfjax.model.loading import Model
from cmfjax.model.nn import layout
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.names import SCALE, tensor_names
from cmfjax.model.nn.resonance import Resonance
from cmfjax.model.nn.weights import Attention, Ffn, Layer, Weights

Named = Iterator[tuple[str, Callable[[], Any]]]
"""Each tensor's name, and what makes its vector or its linear layer, one at a time."""


def save(model: Model, output: StrPath, *, like: StrPath, overwrite: bool = False) -> None:
    """Write `model`, with whatever weights it now has, as a new sealed genome in float32.

    `like` is the file that it was loaded from, which gives the architecture and tokenizer. That
    file's skills are left out, since they were gated on other weights.
    """
    source = cmf.open(like)
    if Path(output).exists() and Path(output).samefile(like):
        raise InputError(f"{output} is the file that the model came from; name another")
    makers = dict(_tensors(model.config, model.weights))

    def values(name: str) -> np.ndarray:
        shape, made = source.tensors[name].shape, makers[name]()
        found = np.asarray(_matrix(made, model.config) if callable(made) else made)
        if found.shape != shape:
            raise InputError(f"{name} has shape {list(found.shape)}, and {list(shape)} in {like}")
        if not np.isfinite(found).all():
            raise InputError(f"{name} holds NaN or infinity, so nothing was written")
        return found

    names = [name for name in source.tensors if is_trunk(name) and not layout.is_unused(name)]
    for name in names:
        # Experts that route by resonance may come with a gate that nothing reads.
        if name not in makers and not name.endswith("mlp.gate.weight"):
            raise InputError(f"the model has no weights for {name}; was it loaded from {like}?")
    if len(model.weights.layers) != source.header["arch"]["num_layers"]:
        raise InputError(f"the model does not have the number of layers that {like} has")
    origin = {"tool": f"cmfjax {cmfjax.__version__}", "tuned_from": source.trunk_sha256}
    header: Json = {
        key: source.header[key] for key in ("arch", "tokenizer_config") if key in source.header
    }
    header |= {"quant_type": "F32", "provenance": (source.header.get("provenance") or {}) | origin}
    tensors = [cmf.Tensor(name, "f32", partial(values, name)) for name in names if name in makers]
    if layout.SENTENCEPIECE in source.tensors:
        tensors.append(cmf.Tensor(layout.SENTENCEPIECE, "u8", source.raw(layout.SENTENCEPIECE)))
    cmf.write(
        output,
        header,
        tensors,
        vocab=source.vocab or model.frame.tokenizer_json,
        genome_id=Path(output).stem,
        overwrite=overwrite,
    )


@partial(jax.jit, static_argnames="config")
def _matrix(linear: Any, config: ModelConfig) -> jax.Array:
    row = jax.eval_shape(linear.rows, np.zeros(1, np.int32))
    rows = jax.eval_shape(lambda x: linear(x, config.precision), row).shape[1]
    return linear.rows(jnp.arange(rows))


def _given(prefix: str, parts: dict[str, Any], index: int | None = None) -> Named:
    def make(part: Any) -> Any:
        return part if index is None else jax.tree.map(lambda bank: bank[index], part)

    return (
        (prefix + name, partial(make, part)) for name, part in parts.items() if part is not None
    )


def _tensors(config: ModelConfig, weights: Weights) -> Named:
    whole = {layout.EMBEDDING: weights.embedding, layout.FINAL_NORM: weights.final_norm}
    yield from _given("", whole | {layout.HEAD: weights.head})
    for index, layer in enumerate(weights.layers):
        yield from _layer(config, f"model.layers.{index}.", layer)


def _layer(config: ModelConfig, prefix: str, layer: Layer) -> Named:
    attention, sandwiched = layer.attention, layer.attention_out_norm is not None
    weights = {
        "input_layernorm": layer.attention_norm,
        "post_attention_layernorm": layer.attention_out_norm if sandwiched else layer.ffn_norm,
        "pre_feedforward_layernorm": layer.ffn_norm if sandwiched else None,
        "post_feedforward_layernorm": layer.ffn_out_norm,
    }
    yield from _given(prefix, {f"{name}.weight": part for name, part in weights.items()})
    yield from _given(prefix, _fields(attention) | {SCALE: layer.scale})
    yield from _given(prefix, _fields(layer.token) if layer.token else {})
    if isinstance(attention, Attention) and attention.qkv_bias is not None:
        ends = np.cumsum([config.heads, config.kv_heads]) * config.head_dim
        biases = zip("qkv", np.split(np.asarray(attention.qkv_bias), ends), strict=True)
        yield from _given(prefix, {f"self_attn.{x}_proj.bias": bias for x, bias in biases})
    if isinstance(moe := layer.ffn, Ffn):
        yield from _given(f"{prefix}mlp.", _fields(moe))
        return
    assert config.moe is not None
    if len(jax.tree.leaves(moe.experts)[0]) != config.moe.experts or moe.admitted is not None:
        raise InputError("to save a model, load it with growth='off' and task='none'")
    each, shared = _fields(moe.experts), {"shared_expert_gate.weight": moe.shared_gate}
    if isinstance(router := moe.router, Resonance):
        each |= {
            "desc.mu": router.means,
            "desc.u": router.bases,
            "desc.bias": router.biases[:, None],
        }
    else:
        shared["gate.weight"] = router
    yield from _given(f"{prefix}mlp.", shared)
    yield from _given(f"{prefix}mlp.shared_expert.", _fields(moe.shared) if moe.shared else {})
    for index in range(config.moe.experts):
        yield from _given(f"{prefix}mlp.experts.{index}.", each, index)


def _fields(part: object) -> dict[str, Any]:
    return {name: getattr(part, field) for field, name in tensor_names(type(part)).items()}
