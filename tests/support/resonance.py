"""A tiny resonance-routed MoE, and its FFN in float64."""

import numpy as np

from cmfjax import cmf
from tests.support import tiny

EXPERTS, RANK, LAYER = 3, 4, 2
BANK = f"model.layers.{LAYER}.mlp.experts"


def write_model(genome, path):
    """The tiny model with experts in its last layer, whose FFN becomes the shared expert."""
    rng, file = np.random.default_rng(1), cmf.open(genome)
    tensors = tiny.random_tensors()
    for part in ("gate", "up", "down"):
        dense = tensors.pop(f"model.layers.{LAYER}.mlp.{part}_proj.weight")
        tensors[f"model.layers.{LAYER}.mlp.shared_expert.{part}_proj.weight"] = dense
        tensors |= {
            f"{BANK}.{e}.{part}_proj.weight": rng.permutation(dense) for e in range(EXPERTS)
        }
    for expert in range(EXPERTS):
        tensors[f"{BANK}.{expert}.desc.mu"] = rng.normal(0, 0.1, tiny.HIDDEN)
        tensors[f"{BANK}.{expert}.desc.u"] = np.linalg.qr(rng.normal(size=(tiny.HIDDEN, RANK)))[0].T
        tensors[f"{BANK}.{expert}.desc.bias"] = rng.normal(0, 1, 1)
    moe = {
        "num_experts": EXPERTS,
        "top_k": 1,
        "moe_intermediate_size": tiny.WIDTH,
        "norm_topk_prob": True,
        "shared_expert_intermediate_size": tiny.WIDTH,
        "router_resonance": True,
    }
    header = {key: file.header[key] for key in ("quant_type", "tokenizer_config")} | {
        "arch": file.header["arch"] | {"moe": moe}
    }
    cmf.write(
        path,
        header,
        [cmf.Tensor(n, "f32", t) for n, t in tensors.items()],
        vocab=file.vocab,
        genome_id="moe",
    )
    return path


def mixture(file, experts, x):
    """The winner of each row of `x` among `experts`, given by tensor prefix, and the output."""

    def read(name):
        return file.dequantize(name).astype(np.float64)

    def ffn(prefix):
        gate, up, down = (read(f"{prefix}.{part}_proj.weight") for part in ("gate", "up", "down"))
        return (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T

    scores = []
    for expert in experts:
        offset = x - read(f"{expert}.desc.mu")
        error = (offset**2).sum(1) - ((offset @ read(f"{expert}.desc.u").T) ** 2).sum(1)
        shell = read(f"{expert}.desc.shell") if expert.startswith("skill.") else np.inf
        scores.append(np.where(error <= shell, read(f"{expert}.desc.bias") - error, -np.inf))
    winners = np.argmax(scores, 0)
    chosen = np.array([ffn(expert) for expert in experts])[winners, np.arange(len(x))]
    return winners, chosen + ffn(BANK.replace("experts", "shared_expert"))
