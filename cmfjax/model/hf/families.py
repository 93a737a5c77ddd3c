"""The model families, each defined once for reading a checkpoint and for writing one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from cmfjax.errors import UnsupportedError
from cmfjax.files import Json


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
FAMILIES = {
    "llama": Family("Llama", {"max_position_embeddings": 2048}, lists_layer_types=False),
    "mistral": Family(
        "Mistral",
        {"max_position_embeddings": 131072, "sliding_window": 4096},
        lambda *_: True,
        lists_layer_types=False,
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
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError(
            f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
