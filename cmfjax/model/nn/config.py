"""The static settings of a forward pass, read from a file's `arch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cmfjax import devices
from cmfjax._io.files import Json
from cmfjax.errors import FormatError, UnsupportedError
from cmfjax.kernels import Impl, use
from cmfjax.model.nn.rope import Rope, global_rope, plain_rope, rotated_width
from cmfjax.model.settings import Settings

_IMPLEMENTED = {
    "arch_name", "hidden_size", "intermediate_size", "num_layers", "num_attention_heads",
    "num_kv_heads", "head_dim", "vocab_size", "layer_types", "rms_norm_eps", "norm_style",
    "max_position_embeddings", "rope_theta", "tie_word_embeddings", "hidden_act", "yarn", "moe",
    "embed_multiplier", "query_pre_attn_scalar", "rope_local_base_freq", "rope_freq_factors",
    "attn_logit_softcapping", "final_logit_softcapping", "logit_multiplier", "sliding_window",
    "sliding_window_pattern", "partial_rotary_factor", "no_rope_layers", "residual_multiplier",
}  # fmt: skip
_IMPLEMENTED_MOE = {
    "num_experts", "top_k", "moe_intermediate_size", "norm_topk_prob",
    "shared_expert_intermediate_size", "router_resonance",
}  # fmt: skip
# A draft head only speeds up other runtimes.
_HARMLESS = {"mtp"}
_NEUTRAL_VALUES = {"num_loops": 1, "routed_scaling_factor": 1}
_MAX_HEAD_DIM = 4096


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    width: int
    renormalise: bool
    shared_width: int | None
    resonance: bool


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
    windows: tuple[int | None, ...]
    """For each layer, how many positions it attends to; None for all."""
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
    unrotated: tuple[int, ...] = ()
    """The layers that apply no RoPE."""
    residual_scale: float = 1.0

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def from_arch(cls, arch: Json) -> "ModelConfig":
        _refuse_unimplemented(arch)
        heads, kv_heads, head_dim = (
            arch[key] for key in ("num_attention_heads", "num_kv_heads", "head_dim")
        )
        if not (heads and kv_heads and arch["num_layers"]) or heads % kv_heads:
            raise FormatError("a model needs layers, and query heads in whole groups per KV head")
        if head_dim % 2 or not 0 < head_dim <= _MAX_HEAD_DIM:
            raise FormatError(f"head_dim must be even and at most {_MAX_HEAD_DIM}, not {head_dim}")
        rope, local_base = global_rope(arch), arch.get("rope_local_base_freq")
        return cls(
            hidden=arch["hidden_size"],
            ffn_width=arch["intermediate_size"],
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocab=arch["vocab_size"],
            max_positions=arch["max_position_embeddings"],
            windows=_windows(arch),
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
            unrotated=_unrotated(arch.get("no_rope_layers") or []),
            residual_scale=float(arch.get("residual_multiplier") or 1),
        ).under(Settings.for_gates())

    def of_layer(self, index: int) -> "ModelConfig":
        """For a model that has only that layer."""
        unrotated = (0,) if index in self.unrotated else ()
        return replace(self, windows=(self.windows[index],), unrotated=unrotated)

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
    for kind in set(arch["layer_types"]) - {"FullAttention", "SlidingAttention"}:
        raise UnsupportedError(f"layers of type {kind} are not implemented")
    if arch.get("hidden_act", "silu") not in ("silu", "gelu_tanh"):
        raise UnsupportedError(f"the activation {arch['hidden_act']} is not implemented")


def _windows(arch: Json) -> tuple[int | None, ...]:
    window, pattern = arch.get("sliding_window"), arch.get("sliding_window_pattern")
    sliding = [kind == "SlidingAttention" for kind in arch["layer_types"]]
    if any(sliding) and not window:
        raise FormatError("SlidingAttention layers need a sliding_window")
    if window and pattern and not any(sliding):
        sliding = [(index + 1) % pattern != 0 for index in range(len(sliding))]
    return tuple(window if slides else None for slides in sliding)


def _unrotated(listed: list) -> tuple[int, ...]:
    """A flag for each layer or, in files from 0.2.0, the layers' numbers."""
    are_flags = all(isinstance(entry, bool) for entry in listed)
    return tuple(i for i, flag in enumerate(listed) if flag) if are_flags else tuple(listed)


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
