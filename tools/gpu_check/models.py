"""Seeded random models, made on the device, so that an 8B one needs no disk."""

from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import jax
import jax.numpy as jnp

from cmfjax.model import Model, ModelConfig
from cmfjax.model.hf.import_config import arch_from_config
from cmfjax.model.linear.dense import Dense
from cmfjax.model.nn.weights import Attention, Ffn, Layer, Moe, Weights
from cmfjax.model.settings import BF16, computing_in
from cmfjax.skills.lora.factors import initial_factors, with_factors


def model_config(shape, precision):
    with computing_in(precision):
        return ModelConfig.from_arch(arch_from_config(shape))


@partial(jax.jit, static_argnums=(1, 2))
def _matrix(seed, shape, dtype):
    return (jax.random.normal(jax.random.key(seed), shape) * shape[-1] ** -0.5).astype(dtype)


def random_weights(config):
    """Laid out as a loaded Qwen3's are. Under `jax.eval_shape` they take no memory."""
    seeds, hidden = count(), config.hidden
    dtype = jnp.bfloat16 if config.precision == BF16 else jnp.float32

    def linear(*shape):
        return Dense(_matrix(next(seeds), shape, dtype), transposed=False)

    def ffn(width, *bank):
        sides = (width, hidden), (width, hidden), (hidden, width)
        return Ffn(*(linear(*bank, *side) for side in sides))

    def mixture(moe):
        return Moe(linear(moe.experts, hidden), ffn(moe.width, moe.experts), None, None)

    def layer():
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        sides = (queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)
        norms = jnp.ones(config.head_dim), jnp.ones(config.head_dim)
        attention = Attention(*(linear(*side) for side in sides), None, *norms)
        second_half = mixture(config.moe) if config.moe else ffn(config.ffn_width)
        return Layer(jnp.ones(hidden), attention, None, jnp.ones(hidden), second_half, None)

    layers = tuple(layer() for _ in range(config.layers))
    head = None if config.tied else linear(config.vocab, hidden)
    return Weights(linear(config.vocab, hidden), layers, jnp.ones(hidden), head)


def random_model(shape, precision):
    """It has no tokenizer, and never stops generating."""
    config = model_config(shape, precision)
    return Model(config, random_weights(config), SimpleNamespace(stop_ids=(-1,)))


def random_adapter(model, seed):
    """`model` under a LoRA skill of rank 16 on every projection."""
    start = initial_factors(model.weights, range(model.config.layers), 16, seed)
    factors = {
        name: replace(own, b=0.1 * _matrix(seed, own.b.shape, jnp.float32))
        for name, own in start.items()
    }
    return replace(model, weights=with_factors(model.weights, factors))
