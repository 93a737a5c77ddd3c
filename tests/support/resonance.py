"""A tiny resonance-routed MoE, random or trained, and its FFN in float64."""

from dataclasses import replace
from operator import itemgetter

import jax
import numpy as np
import optax

from cmfjax import cmf, trace
from cmfjax.model import forward, load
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


def token_rows(frame, texts, length=32):
    """`texts` as user turns, end to end, cut into rows."""
    ids = [token for text in texts for token in frame.encode_prompt(text)]
    return np.array(ids[: len(ids) - len(ids) % length]).reshape(-1, length)


def language_loss(weights, config, rows):
    logits = forward(config, weights, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


def write_trained_model(genome, path, texts, rounds=2, steps=50, batch=16):
    """The same model, trained whole on `texts`. Each round first refits the experts' subspaces."""
    untrained = cmf.open(write_model(genome, path.with_suffix(".untrained")))
    model, rng = load(untrained), np.random.default_rng(0)
    rows, optimiser = token_rows(model.frame, texts), optax.adam(5e-3)

    @jax.jit
    def step(weights, state, rows):
        gradients = jax.grad(language_loss)(weights, model.config, rows)
        updates, state = optimiser.update(gradients, state)
        router = weights.layers[LAYER].ffn.router
        return _with_router(optax.apply_updates(weights, updates), router), state

    weights, state = model.weights, optimiser.init(model.weights)
    for _ in range(rounds):
        weights = _refit_subspaces(model.config, weights, rows[: 2 * batch])
        for _ in range(steps):
            weights, state = step(weights, state, rows[rng.choice(len(rows), batch)])
    header = {key: untrained.header[key] for key in ("quant_type", "tokenizer_config", "arch")}
    tensors = [cmf.Tensor(name, "f32", np.asarray(t)) for name, t in _tensors(weights)]
    cmf.write(path, header, tensors, vocab=untrained.vocab, genome_id="moe")
    return path


def _with_router(weights, router):
    return weights.with_ffns({LAYER: replace(weights.layers[LAYER].ffn, router=router)})


def _refit_subspaces(config, weights, rows):
    """Each expert takes the mean and principal axes of the tokens that it wins."""
    with trace.capture(["ffn_norm", "moe_router_indices"], [LAYER]) as captured:
        forward(config, weights, rows)
    x, chosen = (np.reshape(values, (rows.size, -1)) for values in captured.values.values())
    won = [x[chosen[:, 0] == expert] for expert in range(EXPERTS)]
    router = replace(
        weights.layers[LAYER].ffn.router,
        means=np.array([part.mean(0) for part in won]),
        bases=np.array([np.linalg.svd(part - part.mean(0), False)[2][:RANK] for part in won]),
        biases=np.zeros(EXPERTS, np.float32),
    )
    return _with_router(weights, router)


def _tensors(weights):
    def ffn(prefix, parts):
        for name in ("gate", "up", "down"):
            yield f"{prefix}.{name}_proj.weight", getattr(parts, name).matrix

    yield "model.embed_tokens.weight", weights.embedding.matrix
    yield "model.norm.weight", weights.final_norm
    yield "lm_head.weight", weights.head.matrix
    for index, layer in enumerate(weights.layers):
        prefix = f"model.layers.{index}"
        yield f"{prefix}.input_layernorm.weight", layer.attention_norm
        yield f"{prefix}.post_attention_layernorm.weight", layer.ffn_norm
        for name in ("q", "k", "v", "out"):
            yield (
                f"{prefix}.self_attn.{name[0]}_proj.weight",
                getattr(layer.attention, name).matrix,
            )
        if index != LAYER:
            yield from ffn(f"{prefix}.mlp", layer.ffn)
    moe = weights.layers[LAYER].ffn
    yield from ffn(BANK.replace("experts", "shared_expert"), moe.shared)
    for expert in range(EXPERTS):
        yield from ffn(f"{BANK}.{expert}", jax.tree.map(itemgetter(expert), moe.experts))
        yield f"{BANK}.{expert}.desc.mu", moe.router.means[expert]
        yield f"{BANK}.{expert}.desc.u", moe.router.bases[expert]
        yield f"{BANK}.{expert}.desc.bias", moe.router.biases[expert : expert + 1]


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
