"""The model families, each defined once for reading a checkpoint and for writing one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from cmfjax._io.files import Json
from cmfjax.errors import UnsupportedError
from cmfjax.model.hf.quirks import Gemma4, Granite4, Lfm2, Quirks, Qwen35


@dataclass(frozen=True)
class Family:
    class_name: str
    defaults: Json
    """What transformers assumes when the config is silent."""
    slides: Callable[[Json, int], bool] | None = None
    """Whether a layer has a window, if the config lists no `layer_types`. None if none ever has."""
    lists_layer_types: bool = True
    window_switch: bool = False
    """Whether windows apply only under `use_sliding_window`."""
    gemma: bool = False
    """Gemma's norms, scaled embeddings and name for the activation."""
    numbers: tuple[str, ...] = ()
    """Settings that the config and the `arch` spell alike."""
    local_rope: bool = False
    experts: bool = False
    spelling: str = "plain"
    """Of its tensors: `plain`, `fused`, `mixtral`, `lfm2` or `granite4`."""
    multipliers: bool = False
    """Granite's, of the embeddings, attention scores, residuals and logits."""
    skips_rope: bool = False
    """Whether some layers apply none."""
    own: Quirks = field(default_factory=Quirks)


_QWEN = Family(
    "Qwen2",
    {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
    lambda config, layer: layer >= config["max_window_layers"],
    window_switch=True,
)
_GEMMA_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_OLMO = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
FAMILIES = {
    "llama": Family("Llama", {"max_position_embeddings": 2048}, lists_layer_types=False),
    "mistral": Family(
        "Mistral",
        {"max_position_embeddings": 131072, "sliding_window": 4096},
        lambda *_: True,
        lists_layer_types=False,
    ),
    "ministral": Family("Ministral", _MISTRAL | {"sliding_window": 4096}, lambda *_: True),
    "ministral3": Family(
        "Ministral3",
        _MISTRAL | {"max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5},
        lambda *_: True,
        lists_layer_types=False,
    ),
    "mixtral": Family(
        "Mixtral",
        _MISTRAL
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8}
        | {"num_experts_per_tok": 2, "norm_topk_prob": True},
        lambda *_: True,
        lists_layer_types=False,
        experts=True,
        spelling="mixtral",
    ),
    "smollm3": Family(
        "SmolLM3",
        {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6}
        | {"tie_word_embeddings": True, "no_rope_layer_interval": 4},
        lambda config, layer: layer in unrotated_layers(config),
        window_switch=True,
        skips_rope=True,
    ),
    "phi3": Family(
        "Phi3",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
        | {"rms_norm_eps": 1e-5},
        lambda *_: True,
        lists_layer_types=False,
        spelling="fused",
    ),
    "granite": Family(
        "Granite", {"max_position_embeddings": 2048}, lists_layer_types=False, multipliers=True
    ),
    "olmo2": Family("Olmo2", _OLMO, lists_layer_types=False),
    "olmo3": Family(
        "Olmo3",
        _OLMO | {"sliding_window": 4096, "rope_theta": 5e5},
        lambda _, layer: (layer + 1) % 4 != 0,
        local_rope=True,
    ),
    "qwen2": _QWEN,
    "qwen3": replace(_QWEN, class_name="Qwen3", defaults=_QWEN.defaults | {"head_dim": 128}),
    "qwen2_moe": replace(
        _QWEN,
        class_name="Qwen2Moe",
        slides=lambda config, layer: layer % 2 == 0 and layer < config["max_window_layers"],
        experts=True,
    ),
    "qwen3_moe": replace(
        _QWEN, class_name="Qwen3Moe", slides=lambda *_: True, lists_layer_types=False, experts=True
    ),
    "gemma2": Family(
        "Gemma2",
        _GEMMA_DEFAULTS
        | {"max_position_embeddings": 8192}
        | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        lambda _, layer: layer % 2 == 0,
        gemma=True,
        numbers=("query_pre_attn_scalar", "final_logit_softcapping", "attn_logit_softcapping"),
    ),
    "gemma3_text": Family(
        "Gemma3",
        _GEMMA_DEFAULTS
        | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        lambda config, layer: (layer + 1) % config.get("sliding_window_pattern", 6) != 0,
        gemma=True,
        # It has attn_logit_softcapping too, but never applies it.
        numbers=("query_pre_attn_scalar", "final_logit_softcapping"),
        local_rope=True,
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybrid",
        {"max_position_embeddings": 2048, "num_local_experts": 8, "shared_intermediate_size": 1024},
        spelling="granite4",
        multipliers=True,
        own=Granite4(),
    ),
    "lfm2": Family(
        "Lfm2",
        {"max_position_embeddings": 128000, "num_key_value_heads": 8, "rope_theta": 1e6}
        | {"tie_word_embeddings": True, "norm_eps": 1e-5, "conv_L_cache": 3}
        | {"intermediate_size": 12288, "block_auto_adjust_ff_dim": True}
        | {"block_ffn_dim_multiplier": 1, "block_multiple_of": 256},
        spelling="lfm2",
        own=Lfm2(),
    ),
    "qwen3_5_text": Family(
        "Qwen3_5",
        {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256}
        | {"partial_rotary_factor": 0.25, "full_attention_interval": 4}
        | {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        own=Qwen35(),
    ),
    "gemma4_text": Family(
        "Gemma4",
        _GEMMA_DEFAULTS
        | {"max_position_embeddings": 131072, "sliding_window": 512, "global_head_dim": 512}
        | {"hidden_size_per_layer_input": 256},
        lambda _, layer: (layer + 1) % 6 != 0,
        gemma=True,
        numbers=("final_logit_softcapping",),
        local_rope=True,
        own=Gemma4(),
    ),
}


def unrotated_layers(config: Json) -> list[int]:
    """SmolLM3's `no_rope_layers` holds 1 where a layer does rotate."""
    layers, rotates = range(config["num_hidden_layers"]), config.get("no_rope_layers")
    rotates = rotates or [(i + 1) % config["no_rope_layer_interval"] for i in layers]
    return [layer for layer in layers if not rotates[layer]]


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(
            f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]


def spelling_of(arch: Json) -> str:
    return FAMILIES[arch["arch_name"]].spelling if arch["arch_name"] in FAMILIES else "plain"
