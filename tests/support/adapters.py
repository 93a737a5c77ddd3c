"""LoRA adapters for the tiny model, in the layout that peft saves."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "bias": "none", "use_dora": False}
EVERY_QUERY = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(tiny.LAYERS)]


def random_factors(ranks, size=0.1):
    rng, tensors = np.random.default_rng(1), tiny.random_tensors()
    return {
        name: (
            rng.normal(0, size, (rank, tensors[f"{name}.weight"].shape[1])),
            rng.normal(0, size, (len(tensors[f"{name}.weight"]), rank)),
        )
        for name, rank in ranks.items()
    }


def write(folder, factors, extra_tensors=None, **config):
    folder.mkdir()
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": np.ascontiguousarray(values, np.float32)
        for name, pair in factors.items()
        for letter, values in zip("AB", pair, strict=True)
    }
    save_file(tensors | (extra_tensors or {}), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | config))
    return folder


def write_random(folder, extra_tensors=None, **config):
    return write(folder, random_factors(dict.fromkeys(EVERY_QUERY, 4)), extra_tensors, **config)
