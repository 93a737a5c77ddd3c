"""A Hugging Face `config.json` as a CMF `arch`, in the spelling that cortiq also writes.

cortiq appends only to genomes whose `arch` survives its own round trip unchanged, so the keys
present and the digits of each number matter here.
"""

import math

from cmfjax._io.files import Json
from cmfjax.cmf.jsontext import short_float32, short_float64
from cmfjax.errors import UnsupportedError
from cmfjax.model.hf.families import Family, family_of, unrotated_layers
from cmfjax.model.nn.rope import llama3_factors

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_LAYER_TYPES = {"full_attention": "FullAttention", "sliding_attention": "SlidingAttention"}
_REFUSED_IF_SET = ("use_bidirectional_attention", "mlp_bias")
_TEXT_DEFAULTS: dict[str, Json] = {
    "mistral3": {"model_type": "mistral", "tie_word_embeddings": True},
    "gemma3": {"model_type": "gemma3_text", "num_attention_heads": 8, "vocab_size": 262208},
    "gemma4": {"model_type": "gemma4_text"},
    "qwen3_5": {"model_type": "qwen3_5_text"},
}


def text_config(config: Json) -> Json:
    """The language model's settings, which multimodal models nest and give only in part."""
    if (kind := str(config.get("model_type"))) not in _TEXT_DEFAULTS:
        return config
    passed = ("quantization_config", "tie_word_embeddings", *_REFUSED_IF_SET)
    outer = {key: config[key] for key in passed if key in config}
    return _TEXT_DEFAULTS[kind] | outer | config["text_config"]


def fp8_block(config: Json) -> list[int]:
    """The rows and columns that share a scale. Any other kind of quantisation is refused."""
    settings = config.get("quantization_config") or {"quant_method": "fp8"}
    if (method := settings.get("quant_method")) != "fp8":
        raise UnsupportedError(
            f"a quantization_config with the method {method!r:.40} is not implemented; take the "
            "model's bf16 or FP8 weights"
        )
    return settings.get("weight_block_size") or [128, 128]


def rope_settings(config: Json) -> Json:
    """The RoPE settings of full-attention layers, in either spelling."""
    settings = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return settings.get("full_attention") or settings


def arch_from_config(config: Json) -> Json:
    family = family_of(config.get("model_type"))
    config = family.defaults | config
    config |= family.own.usual(config)
    fp8_block(config)
    for key in filter(config.get, _REFUSED_IF_SET):
        raise UnsupportedError(f"the setting {key} is not implemented")
    heads, hidden = config["num_attention_heads"], config["hidden_size"]
    head_dim, layer_types = config.get("head_dim") or hidden // heads, _layer_types(family, config)
    arch = {
        "arch_name": config["model_type"],
        "hidden_size": hidden,
        "intermediate_size": config["intermediate_size"],
        "num_layers": config["num_hidden_layers"],
        "num_attention_heads": heads,
        "num_kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": head_dim,
        "vocab_size": config["vocab_size"],
        "layer_types": layer_types,
        "rms_norm_eps": short_float64(config.get("rms_norm_eps", 1e-6)),
        "norm_style": "qwen",
        "tie_word_embeddings": bool(config.get("tie_word_embeddings")),
        "partial_rotary_factor": 1.0,
        "max_position_embeddings": config["max_position_embeddings"],
        # cortiq writes these four back whenever it appends, and the trunk's hash covers them.
        "attention_sink": False,
        "linear_conv_kernel_dim": None,
        "linear_num_key_heads": None,
        "linear_num_value_heads": None,
    } | _rope(family, config, head_dim)
    activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
    if activation not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation!r} is not implemented")
    if _ACTIVATIONS[activation] != "silu":
        arch["hidden_act"] = _ACTIVATIONS[activation]
    if "SlidingAttention" in layer_types:
        arch["sliding_window"] = config["sliding_window"]
    if family.gemma:
        arch |= {"norm_style": "gemma", "embed_multiplier": short_float32(math.sqrt(hidden))}
    arch |= {key: short_float64(config[key]) for key in family.numbers if config.get(key)}
    if family.skips_rope and unrotated_layers(config):
        arch["no_rope_layers"] = [i in unrotated_layers(config) for i in range(len(layer_types))]
    if family.multipliers:
        arch |= _multipliers(config)
    if family.experts:
        arch["moe"] = _moe(config)
    return arch | family.own.arch(config)


def _multipliers(config: Json) -> Json:
    found = {
        "embed_multiplier": short_float32(config.get("embedding_multiplier", 1)),
        "logit_multiplier": short_float32(1 / config.get("logits_scaling", 1)),
        "residual_multiplier": short_float64(config.get("residual_multiplier", 1)),
    }
    scalar = short_float64(config.get("attention_multiplier", 1) ** -2)
    return {k: v for k, v in found.items() if v != 1} | {"query_pre_attn_scalar": scalar}


def _layer_types(family: Family, config: Json) -> list[str]:
    layers, slides = range(config["num_hidden_layers"]), family.slides
    if slides is None or (family.window_switch and not config.get("use_sliding_window")):
        return ["FullAttention" for _ in layers]
    if config.get("layer_types"):
        for name in set(config["layer_types"]) - _LAYER_TYPES.keys():
            raise UnsupportedError(f"the layer type {name!r} is not implemented")
        return [_LAYER_TYPES[name] for name in config["layer_types"]]
    windowed = bool(config.get("sliding_window"))
    return [
        "SlidingAttention" if windowed and slides(config, i) else "FullAttention" for i in layers
    ]


def _rope(family: Family, config: Json, head_dim: int) -> Json:
    settings = rope_settings(config)
    arch: Json = {}
    if family.local_rope:
        by_layer_type = config.get("rope_parameters") or {}
        local = by_layer_type.get("sliding_attention") or {}
        if local.get("rope_type", "default") != "default":
            raise UnsupportedError("RoPE scaling of sliding-window layers is not implemented")
        local_base = (
            local.get("rope_theta") or config.get("rope_local_base_freq") or config["rope_theta"]
        )
        arch["rope_local_base_freq"] = short_float64(local_base)
    share = settings.get("partial_rotary_factor", config.get("partial_rotary_factor")) or 1
    if share != 1:
        if config["model_type"] not in ("phi3", "qwen3_5_text"):
            raise UnsupportedError("partial_rotary_factor is implemented only for Phi and Qwen3.5")
        arch["partial_rotary_factor"], head_dim = short_float32(share), int(head_dim * share)
    base = short_float64(settings.get("rope_theta") or config.get("rope_theta", 10000))
    arch["rope_theta"] = base
    original = {"original_max_position_embeddings": config["max_position_embeddings"]}
    settings = original | {key: value for key, value in settings.items() if value is not None}
    match settings.get("rope_type", settings.get("type", "default")):
        case "default":
            pass
        case "linear":
            arch["rope_freq_factors"] = [short_float64(settings["factor"])] * (head_dim // 2)
        case "llama3":
            factors = llama3_factors(settings, base, head_dim)
            arch["rope_freq_factors"] = [short_float64(factor) for factor in factors]
        case "yarn":
            arch["yarn"] = _yarn(settings)
        case "longrope" | "su":
            arch |= _longrope(config, settings)
        case other:
            raise UnsupportedError(f"RoPE scaling of type {other!r} is not implemented")
    if settings.get("llama_4_scaling_beta"):
        # Up to here, its scaling of queries is exactly 1.
        limits = (settings["original_max_position_embeddings"], config["max_position_embeddings"])
        arch["max_position_embeddings"] = min(limits)
    return arch


def _longrope(config: Json, settings: Json) -> Json:
    """Only the original context is kept: beyond it, transformers swaps every frequency."""
    key, longest = "original_max_position_embeddings", config["max_position_embeddings"]
    original = config.get(key) or settings[key]
    stretch = max(settings.get("factor", longest / original), 1)
    amplitude = settings.get("attention_factor", math.sqrt(1 + math.log(stretch, original)))
    return {
        "max_position_embeddings": min(original, longest),
        "rope_freq_factors": [*map(short_float64, settings["short_factor"])],
        "yarn": _yarn({"factor": 1, key: original, "attention_factor": amplitude}),
    }


def _yarn(settings: Json) -> Json:
    if not settings.get("truncate", True):
        raise UnsupportedError("YaRN with truncate off is not implemented")
    factor = settings["factor"]
    growth, scales = 0.1 * math.log(max(factor, 1)), ("mscale", "mscale_all_dim")
    above, below = map(settings.__getitem__, scales) if all(map(settings.get, scales)) else (1, 0)
    amplitude = settings.get("attention_factor", (growth * above + 1) / (growth * below + 1))
    return {
        "factor": short_float32(factor),
        "original_max_position_embeddings": settings["original_max_position_embeddings"],
        "beta_fast": short_float32(settings.get("beta_fast", 32)),
        "beta_slow": short_float32(settings.get("beta_slow", 1)),
        "attention_factor": short_float32(amplitude),
    }


def _moe(config: Json) -> Json:
    moe = {
        "num_experts": config.get("num_experts") or config["num_local_experts"],
        "top_k": config["num_experts_per_tok"],
        "moe_intermediate_size": config[
            "intermediate_size" if config["model_type"] == "mixtral" else "moe_intermediate_size"
        ],
        "norm_topk_prob": bool(config.get("norm_topk_prob")),
    }
    if shared := config.get("shared_expert_intermediate_size"):
        moe["shared_expert_intermediate_size"] = shared
    return moe
