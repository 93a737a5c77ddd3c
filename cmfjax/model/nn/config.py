"""The static settings of a forward pass, read from a file's `arch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cmfjax import devices
from cmfjax._io.files import Json
from cmfjax.errors import FormatError, UnsupportedError
from cmfjax.kernels import Impl, use
from cmfjax.model.nn.kinds import CONVOLUTION, DELTA, LayerKind, layer_kinds
from cmfjax.model.nn.rope import Rope, global_rope, plain_rope, rotated_width
from cmfjax.model.settings import Settings

_IMPLEMENTED = {
    "arch_name", "hidden_size", "intermediate_size", "num_layers", "num_attention_heads",
    "num_kv_heads", "head_dim", "vocab_size", "layer_types", "rms_norm_eps", "norm_style",
    "max_position_embeddings", "rope_theta", "tie_word_embeddings", "hidden_act", "yarn", "moe",
    "embed_multiplier", "query_pre_attn_scalar", "rope_local_base_freq", "rope_freq_factors",
    "attn_logit_softcapping", "final_logit_softcapping", "logit_multiplier", "sliding_window",
    "sliding_window_pattern", "partial_rotary_factor", "no_rope_layers", "residual_multiplier",
    "linear_core", "linear_conv_kernel_dim", "linear_num_key_heads", "linear_num_value_heads",
    "linear_key_head_dim", "linear_value_head_dim", "global_head_dim", "num_global_kv_heads",
    "global_partial_rotary_factor", "attn_v_norm", "attention_k_eq_v", "num_kv_shared_layers",
    "use_double_wide_mlp", "hidden_size_per_layer_input",
}  # fmt: skip
_IMPLEMENTED_MOE = {
    "num_experts", "top_k", "moe_intermediate_size", "norm_topk_prob",
    "shared_expert_intermediate_size", "router_resonance",
}  # fmt: skip
# A draft head only speeds up other runtimes.
_HARMLESS = {"mtp"}
_NEUTRAL_VALUES = {"num_loops": 1, "routed_scaling_factor": 1}


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    width: int
    renormalise: bool
    shared_width: int | None
    resonance: bool


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of all the queries, keys and values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim


@dataclass(frozen=True)
class ModelConfig:
    """Hashable, so that it can be a static argument of jitted functions."""

    hidden: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int
    kinds: tuple[LayerKind, ...]
    stream: int
    """The width of what passes between layers. See `stream.py`."""
    rope: Rope
    window_rope: Rope
    norm_eps: float
    norm_offset: float
    activation: str
    attention_scale: float
    embedding_scale: float
    logit_scale: float
    attention_softcap: float | None
    logit_softcap: float | None
    tied: bool
    moe: MoeConfig | None
    precision: str = "highest"
    """Matmul precision. JAX's default would round float32 products to TF32 on a GPU."""
    packed: bool = False
    """Whether quantised weights stay packed, which changes the last bits of each product."""
    kernels: Impl = "auto"
    layout: devices.Layout = devices.ONE_DEVICE
    residual_scale: float = 1.0
    taps: int = 0
    """How many tokens a convolution reads."""
    delta: DeltaConfig | None = None
    gates_attention: bool = False
    """Whether each query is followed by a gate for its head's output."""
    norms_values: bool = False
    keys_as_values: bool = False
    """Whether layers with no window have one projection for both."""
    token_width: int = 0
    """Of the embedding that each layer has for itself."""

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(kind.window for kind in self.kinds)

    @property
    def is_recurrent(self) -> bool:
        return not all(kind.attends for kind in self.kinds)

    def rope_of(self, kind: LayerKind) -> Rope:
        return self.rope if kind.window is None else self.window_rope

    @classmethod
    def from_arch(cls, arch: Json) -> "ModelConfig":
        _refuse_unimplemented(arch)
        hidden, token_width = arch["hidden_size"], arch.get("hidden_size_per_layer_input") or 0
        kinds, stream = layer_kinds(arch, 2 * hidden + 1 if token_width else hidden)
        mixers, head_dim = {kind.mixer for kind in kinds}, arch["head_dim"]
        rope, local_base = global_rope(arch), arch.get("rope_local_base_freq")
        return cls(
            hidden=hidden,
            ffn_width=arch["intermediate_size"],
            heads=arch["num_attention_heads"],
            kv_heads=arch["num_kv_heads"],
            head_dim=head_dim,
            vocab=arch["vocab_size"],
            max_positions=arch["max_position_embeddings"],
            kinds=kinds,
            stream=stream,
            rope=rope,
            window_rope=plain_rope(local_base, rotated_width(arch)) if local_base else rope,
            norm_eps=float(arch["rms_norm_eps"]),
            norm_offset=float(arch.get("norm_style") == "gemma"),
            activation=arch.get("hidden_act", "silu"),
            attention_scale=abs(arch.get("query_pre_attn_scalar") or head_dim) ** -0.5,
            embedding_scale=float(arch.get("embed_multiplier", 1)),
            logit_scale=float(arch.get("logit_multiplier") or 1),
            attention_softcap=float(arch.get("attn_logit_softcapping") or 0) or None,
            logit_softcap=float(arch.get("final_logit_softcapping") or 0) or None,
            tied=arch.get("tie_word_embeddings", False),
            moe=_moe(arch["moe"]) if arch.get("moe") else None,
            residual_scale=float(arch.get("residual_multiplier") or 1),
            taps=_positive(arch, "linear_conv_kernel_dim") if mixers & {CONVOLUTION, DELTA} else 0,
            delta=_delta(arch) if DELTA in mixers else None,
            gates_attention=arch.get("arch_name", "").startswith("qwen3_5"),
            norms_values=bool(arch.get("attn_v_norm")),
            keys_as_values=bool(arch.get("attention_k_eq_v")),
            token_width=token_width,
        ).under(Settings.for_gates())

    def of_layer(self, index: int) -> "ModelConfig":
        """For a model that has only that layer."""
        return replace(self, kinds=(self.kinds[index],))

    def under(self, settings: Settings) -> "ModelConfig":
        """With those of `settings` that the forward reads."""
        names = ("precision", "packed", "kernels", "layout")
        return replace(self, **{name: getattr(settings, name) for name in names})

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make kernels follow this config, whatever context the caller is in."""
        with use(self.kernels), devices.default_layout(self.layout):
            yield


def _refuse_unimplemented(arch: Json) -> None:
    extra = {key: arch[key] for key in arch.keys() - _IMPLEMENTED - _HARMLESS}
    extra |= {k: v for k, v in (arch.get("moe") or {}).items() if k not in _IMPLEMENTED_MOE}
    extra["mscale_all_dim"] = (arch.get("yarn") or {}).get("mscale_all_dim")
    for key, value in sorted(extra.items()):
        if value not in (None, False, _NEUTRAL_VALUES.get(key)):
            raise UnsupportedError(f"the model setting {key} = {value!r:.60} is not implemented")
    if arch.get("hidden_act", "silu") not in ("silu", "gelu_tanh"):
        raise UnsupportedError(f"the activation {arch['hidden_act']} is not implemented")


def _positive(arch: Json, key: str) -> int:
    if not arch.get(key):
        raise FormatError(f"the model's layers need the setting {key}")
    return arch[key]


def _delta(arch: Json) -> DeltaConfig:
    if (core := (arch.get("linear_core") or {}).get("kind")) != "gated_delta_net":
        raise UnsupportedError(f"LinearAttention of the kind {core!r:.40} is not implemented")
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    delta = DeltaConfig(*(_positive(arch, f"linear_{name}") for name in names))
    if delta.heads % delta.key_heads:
        raise FormatError("linear attention needs value heads in whole groups per key head")
    return delta


def _moe(moe: Json) -> MoeConfig:
    if not 1 <= moe["top_k"] <= moe["num_experts"]:
        raise FormatError("moe.top_k must lie between 1 and moe.num_experts")
    return MoeConfig(
        moe["num_experts"],
        moe["top_k"],
        moe["moe_intermediate_size"],
        moe.get("norm_topk_prob", False),
        moe.get("shared_expert_intermediate_size"),
        moe.get("router_resonance", False),
    )
