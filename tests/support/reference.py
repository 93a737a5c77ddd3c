"""The tiny Llama's forward in float64 NumPy, one head at a time."""

import numpy as np

from tests.support.tiny import CONFIG, LAYERS


def _norm(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weight


def _rotate(x):
    half = x.shape[1] // 2
    angles = np.outer(np.arange(len(x)), CONFIG["rope_theta"] ** -(np.arange(half) / half))
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)
    return np.hstack([turned.real, turned.imag])


def hidden_states(tensors, tokens):
    """The residual stream after each layer."""
    x, states = tensors["model.embed_tokens.weight"][tokens].astype(np.float64), []
    for index in range(LAYERS):
        prefix = f"model.layers.{index}."
        w = {name.split(".")[-2]: t for name, t in tensors.items() if name.startswith(prefix)}
        normed, heads = _norm(x, w["input_layernorm"]), []
        queries = np.hsplit(normed @ w["q_proj"].T, 4)
        keys, values = (np.hsplit(normed @ w[name].T, 2) for name in ("k_proj", "v_proj"))
        for head, q in enumerate(queries):
            scores = _rotate(q) @ _rotate(keys[head // 2]).T / np.sqrt(q.shape[1])
            shares = np.tril(np.exp(scores))
            heads.append(shares / shares.sum(1, keepdims=True) @ values[head // 2])
        x = x + np.hstack(heads) @ w["o_proj"].T
        normed = _norm(x, w["post_attention_layernorm"])
        gate = normed @ w["gate_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * (normed @ w["up_proj"].T)) @ w["down_proj"].T
        states.append(x)
    return states


def logits(tensors, tokens):
    final = _norm(hidden_states(tensors, tokens)[-1], tensors["model.norm.weight"])
    return final @ tensors["lm_head.weight"].T
