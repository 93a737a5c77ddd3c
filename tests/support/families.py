"""Tiny models that transformers builds and saves itself."""

import numpy as np

from cmfjax import cmf
from cmfjax.cmf.kinds.lora import MODULE
from cmfjax.skills.lora.record import Module, append_lora_skill
from tests.support import tiny

IDS = np.random.default_rng(0).integers(3, 256, (1, 12))
SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": tiny.VOCAB, "max_position_embeddings": 256,
    "pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0] * 3}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
MINISTRAL3 = {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.1}
MULTIPLIERS = {
    "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}  # fmt: skip
GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "sliding_window": 4,
    "head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 30.0,
}  # fmt: skip
HYBRIDS = {
    "granitemoehybrid": MULTIPLIERS | {
        "layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 40,
        "position_embedding_type": "rope", "mamba_n_heads": 1,
    },
    "lfm2": {
        "num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 16,
        "intermediate_size": 70,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 16,
        "linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma4_text": GEMMA4 | {
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": tiny.VOCAB,
        "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
    },
}  # fmt: skip
FAMILIES = HYBRIDS | {
    "gemma4_text as the large ones": GEMMA4 | {
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 6},
    "smollm3": {"no_rope_layer_interval": 2},
    "phi3": {"sliding_window": 6},
    "phi3 as Phi-4 mini": {
        "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE,
        "original_max_position_embeddings": 64, "tie_word_embeddings": True,
    },
    "granite": MULTIPLIERS,
    "olmo2": {},
    "olmo3": MIXED | {"rope_scaling": YARN},
    "ministral": MIXED | {"head_dim": 8},
    "ministral3": {"head_dim": 8, "rope_parameters": YARN | MINISTRAL3},
}  # fmt: skip


def saved(folder, family, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    own = SIZES | FAMILIES.get(family, {}) | settings
    config = transformers.AutoConfig.for_model(family.split()[0], **own)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        values.normal_(-2 if "A_log" in name else float(values.ndim == 1), 0.2)
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tiny.tokenizer_json(), "utf-8")
    return model


def logits_of(model, ids=IDS):
    import torch

    return model(torch.tensor(ids)).logits.detach().numpy()


def add_random_skill(path, name="random", size=0.1):
    """On every matrix that can be adapted, each with a rank and a scale of its own."""
    rng, modules = np.random.default_rng(0), {}
    for key, entry in cmf.open(path).tensors.items():
        if MODULE.fullmatch(module := key.removesuffix(".weight")):
            (rows, columns), rank = entry.shape, int(rng.integers(1, 4))
            a, b = (np.float32(rng.normal(0, size, s)) for s in ((rank, columns), (rows, rank)))
            modules[module] = Module(a, b, float(rank))
    append_lora_skill(path, name, modules, "cmf-im-v1", {})
