"""A CMF `arch` as a Hugging Face `config.json`."""

from dataclasses import replace

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.errors import UnsupportedError, naming
from cmfjax.model.hf.families import family_of
from cmfjax.model.hf.import_config import arch_from_config
from cmfjax.model.nn.config import ModelConfig


def config_from_file(file: cmf.CmfFile) -> Json:
    """The config under which transformers computes what the file does, checked by reading back."""
    arch = file.header["arch"]
    model_type = {"gemma3": "gemma3_text"}.get(arch["arch_name"], arch["arch_name"])
    with naming(file.path):
        family, ours = family_of(model_type), ModelConfig.from_arch(arch)
    window = max((size for size in ours.windows if size), default=None)
    activation = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}[ours.activation]
    config: Json = {
        "architectures": [f"{family.class_name}ForCausalLM"],
        "model_type": model_type,
        "hidden_size": ours.hidden,
        "intermediate_size": ours.ffn_width,
        "num_hidden_layers": ours.layers,
        "num_attention_heads": ours.heads,
        "num_key_value_heads": ours.kv_heads,
        "head_dim": ours.head_dim,
        "vocab_size": ours.vocab,
        "max_position_embeddings": ours.max_positions,
        "rms_norm_eps": ours.norm_eps,
        "tie_word_embeddings": "lm_head.weight" not in file.tensors,
        "hidden_activation" if family.gemma else "hidden_act": activation,
        "rope_theta": float(arch.get("rope_theta", 10000)),
        "rope_scaling": _rope_scaling(file),
    }
    if family.slides:
        config["sliding_window"] = window
    if family.lists_layer_types:
        config["layer_types"] = [
            "sliding_attention" if size else "full_attention" for size in ours.windows
        ]
    if family.window_switch:
        config["use_sliding_window"] = window is not None
    if family.gemma:
        config |= {
            "query_pre_attn_scalar": round(arch.get("query_pre_attn_scalar") or ours.head_dim),
            "attn_logit_softcapping": ours.attention_softcap,
            "final_logit_softcapping": ours.logit_softcap,
        }
    local_base = float(arch.get("rope_local_base_freq") or config["rope_theta"])
    if family.local_rope and family.gemma:
        config["rope_local_base_freq"] = local_base
    elif family.local_rope:
        scaling = config.pop("rope_scaling") or {"rope_type": "default"}
        config["rope_parameters"] = {
            "full_attention": scaling | {"rope_theta": config["rope_theta"]},
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        }
    if family.skips_rope:
        config["no_rope_layers"] = [int(kind.rotates) for kind in ours.kinds]
    if family.multipliers:
        config |= {
            "embedding_multiplier": ours.embedding_scale,
            "attention_multiplier": ours.attention_scale,
            "residual_multiplier": ours.residual_scale,
            "logits_scaling": 1 / ours.logit_scale,
        }
    if family.spelling == "fused":
        config["partial_rotary_factor"] = arch.get("partial_rotary_factor", 1.0)
        config["original_max_position_embeddings"] = ours.max_positions
    if model_type == "ministral3":
        # Its attention reads these two whatever the kind of RoPE.
        scaling = {"rope_type": "default", "original_max_position_embeddings": ours.max_positions}
        scaling |= config.pop("rope_scaling") or {}
        config["rope_parameters"] = scaling | {
            "rope_theta": config["rope_theta"],
            "llama_4_scaling_beta": 0.0,
        }
    if ours.moe and family.spelling == "mixtral":
        config |= {"num_local_experts": ours.moe.experts, "num_experts_per_tok": ours.moe.top_k}
    elif moe := ours.moe:
        dense = [
            i for i in range(ours.layers) if f"model.layers.{i}.mlp.gate.weight" not in file.tensors
        ]
        config |= {
            "num_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "moe_intermediate_size": moe.width,
            "norm_topk_prob": moe.renormalise,
            "mlp_only_layers": dense,
        } | ({"shared_expert_intermediate_size": moe.shared_width} if moe.shared_width else {})
    config |= family.own.config(arch, ours)
    if "rope_parameters" in config:
        config.pop("rope_scaling", None)
    _refuse_other_result(file, ours, ModelConfig.from_arch(arch_from_config(config)))
    return config


def _rope_scaling(file: cmf.CmfFile) -> Json | None:
    arch, provenance = file.header["arch"], file.header.get("provenance")
    if arch.get("yarn") and (short := arch.get("rope_freq_factors")):
        amplitude = arch["yarn"].get("attention_factor", 1.0)
        both = {"short_factor": short, "long_factor": short}
        return {"rope_type": "longrope", "factor": 1.0, "attention_factor": amplitude} | both
    if arch.get("yarn"):
        return {"rope_type": "yarn"} | {k: v for k, v in arch["yarn"].items() if v is not None}
    factors = arch.get("rope_freq_factors")
    if factors and len(set(factors)) == 1:
        return {"rope_type": "linear", "factor": float(factors[0])}
    # Llama 3's settings cannot be recovered from its factors, so conversion notes them.
    return provenance.get("rope_scaling") if factors and isinstance(provenance, dict) else None


def _refuse_other_result(file: cmf.CmfFile, ours: ModelConfig, theirs: ModelConfig) -> None:
    for name, wanted in vars(replace(ours, tied=theirs.tied)).items():
        found = getattr(theirs, name)
        if name.endswith("rope"):
            wanted, found = ((*rope.frequencies, rope.amplitude) for rope in (wanted, found))
        numeric = name.endswith("rope") or (isinstance(wanted, float) and isinstance(found, float))
        if not (np.allclose(wanted, found, rtol=1e-6, atol=0) if numeric else wanted == found):
            raise UnsupportedError(f"{file.path}: a Hugging Face config cannot express its {name}")
