"""The factors that a `lora` skill trains, and how they are laid over a backbone."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax.model.linear.dense import Dense, Linear
from cmfjax.model.linear.lora import Lora
from cmfjax.model.nn.weights import Ffn, Layer, Weights
from cmfjax.pytrees import pytree

SCALE = 2.0
"""What peft calls alpha / rank."""
_ATTENTION = {"q": "q", "k": "k", "v": "v", "out": "o"}


@pytree
class Factors:
    a: jax.Array
    """`[in, rank]`."""
    b: jax.Array
    """`[rank, out]`."""


LoraParams = dict[int, dict[str, Factors]]
"""By layer, then by the matrix's name within it, such as `self_attn.q_proj`."""


def _dense_ffn(layer: Layer) -> tuple[str, Ffn | None]:
    """Routed experts are left alone, since each sees too few of the examples."""
    if isinstance(layer.ffn, Ffn):
        return "mlp", layer.ffn
    return "mlp.shared_expert", layer.ffn.shared


def _matrices(layer: Layer) -> Iterator[tuple[str, Linear]]:
    for field, letter in _ATTENTION.items():
        yield f"self_attn.{letter}_proj", getattr(layer.attention, field)
    prefix, ffn = _dense_ffn(layer)
    for part in ("gate", "up", "down") if ffn else ():
        yield f"{prefix}.{part}_proj", getattr(ffn, part)


def _sides(matrix: Linear) -> tuple[int, int]:
    row = jax.eval_shape(lambda m: m.rows(jnp.zeros(1, jnp.int32)), matrix)
    return row.shape[1], jax.eval_shape(lambda m, x: m(x, "highest"), matrix, row).shape[1]


def initial_factors(weights: Weights, layers: range, rank: int, seed: int) -> LoraParams:
    """B is zero, so the skill starts as the backbone."""
    rng = np.random.default_rng(seed)

    def start(matrix: Linear) -> Factors:
        inputs, outputs = _sides(matrix)
        a = rng.uniform(-1, 1, (inputs, rank)) / np.sqrt(inputs)
        return Factors(jnp.asarray(a, jnp.float32), jnp.zeros((rank, outputs), jnp.float32))

    return {i: {name: start(m) for name, m in _matrices(weights.layers[i])} for i in layers}


def with_factors(weights: Weights, params: LoraParams) -> Weights:
    def adapted(layer: Layer, factors: dict[str, Factors]) -> Layer:
        new = {
            name: Lora(m, Dense(factors[name].a), Dense(factors[name].b), jnp.float32(SCALE))
            for name, m in _matrices(layer)
        }
        projections = {field: new[f"self_attn.{x}_proj"] for field, x in _ATTENTION.items()}
        layer = replace(layer, attention=replace(layer.attention, **projections))  # type: ignore[arg-type]
        prefix, ffn = _dense_ffn(layer)
        if ffn is None:
            return layer
        ffn = Ffn(*(new[f"{prefix}.{part}_proj"] for part in ("gate", "up", "down")))
        return replace(
            layer, ffn=ffn if isinstance(layer.ffn, Ffn) else replace(layer.ffn, shared=ffn)
        )

    layers = (adapted(x, params[i]) if i in params else x for i, x in enumerate(weights.layers))
    return replace(weights, layers=tuple(layers))
