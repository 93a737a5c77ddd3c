"""The models, as Hugging Face configs, and the work that both sides are timed on."""

from dataclasses import dataclass

import numpy as np

_QWEN3 = {
    "model_type": "qwen3",
    "head_dim": 128,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}


def _qwen3(layers, hidden, width, heads, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_attention_heads": heads}
    return _QWEN3 | sizes | {"num_hidden_layers": layers} | others


def _mixture(experts, chosen, width):
    counts = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
    return counts | {"model_type": "qwen3_moe", "norm_topk_prob": True}


_TINY = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": 768}
SHAPES = {
    "0.6B": _qwen3(28, 1024, 3072, 16, tie_word_embeddings=True),
    "8B": _qwen3(36, 4096, 12288, 32),
    "30B-A3B": _qwen3(48, 2048, 6144, 32, num_key_value_heads=4, **_mixture(128, 8, 768)),
    "tiny": _qwen3(1, 64, 96, 4, **_TINY),
    "tiny mixture": _qwen3(1, 64, 96, 4, **_TINY, **_mixture(8, 2, 32)),
}


def shape(name, layers=None):
    return SHAPES[name] | ({"num_hidden_layers": layers} if layers else {})


@dataclass(frozen=True)
class Work:
    prompts: int = 64
    prompt_tokens: int = 128
    sequences: tuple[int, ...] = (1, 16, 64)
    context_tokens: int = 32
    decoded: int = 64
    batch: int = 8
    example_tokens: int = 256
    """Half of each example is its reply."""
    rank: int = 16
    steps_a_round: int = 8
    rounds: int = 3

    @classmethod
    def for_model(cls, name):
        return cls(2, 8, (2,), 8, 16, 2, 128, 2, 2, 1) if name == "tiny" else cls()


def random_ids(config, rows, length):
    return np.random.default_rng(0).integers(3, config["vocab_size"], (rows, length)).tolist()
