"""The factors that a `lora` skill trains, and how they are laid over a backbone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import field, replace

import jax
import jax.numpy as jnp
import numpy as np

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.model.linear.dense import Dense, Linear
from cmfjax.model.linear.low_rank import LowRank
from cmfjax.model.nn.weights import Ffn, Layer, Weights

SCALE = 2.0
"""What peft calls alpha / rank."""
_ATTENTION = {"q": "q", "k": "k", "v": "v", "out": "o"}


@pytree
class Factors:
    """One matrix's factors in every layer that has it. Few large arrays compile far faster."""

    a: jax.Array
    """`[layers, in, rank]`."""
    b: jax.Array
    """`[layers, rank, out]`."""
    layers: tuple[int, ...] = field(metadata=STATIC)


LoraParams = dict[str, Factors]
"""By the matrix's name within a layer, such as `self_attn.q_proj`."""


def _dense_ffn(layer: Layer) -> tuple[str, Ffn | None]:
    """Routed experts are left alone, since each sees too few of the examples."""
    if isinstance(layer.ffn, Ffn):
        return "mlp", layer.ffn
    return "mlp.shared_expert", layer.ffn.shared


def _matrices(layer: Layer) -> Iterator[tuple[str, Linear]]:
    for part, letter in _ATTENTION.items():
        yield f"self_attn.{letter}_proj", getattr(layer.attention, part)
    prefix, ffn = _dense_ffn(layer)
    for part in ("gate", "up", "down") if ffn else ():
        yield f"{prefix}.{part}_proj", getattr(ffn, part)


def _sides(matrix: Linear) -> tuple[int, int]:
    row = jax.eval_shape(lambda m: m.rows(jnp.zeros(1, jnp.int32)), matrix)
    return row.shape[1], jax.eval_shape(lambda m, x: m(x, "highest"), matrix, row).shape[1]


def initial_factors(weights: Weights, layers: range, rank: int, seed: int) -> LoraParams:
    """B is zero, so the skill starts as the backbone."""
    rng = np.random.default_rng(seed)

    by_name: dict[str, dict[int, Linear]] = defaultdict(dict)
    for index in layers:
        for name, matrix in _matrices(weights.layers[index]):
            by_name[name][index] = matrix

    def start(matrices: dict[int, Linear]) -> Factors:
        inputs, outputs = _sides(next(iter(matrices.values())))
        a = rng.uniform(-1, 1, (len(matrices), inputs, rank)) / np.sqrt(inputs)
        b = jnp.zeros((len(matrices), rank, outputs), jnp.float32)
        return Factors(jnp.asarray(a, jnp.float32), b, tuple(matrices))

    return {name: start(matrices) for name, matrices in by_name.items()}


def by_layer(params: LoraParams) -> dict[int, dict[str, tuple[jax.Array, jax.Array]]]:
    found: dict[int, dict[str, tuple[jax.Array, jax.Array]]] = defaultdict(dict)
    for name, own in params.items():
        for index, a, b in zip(own.layers, jnp.unstack(own.a), jnp.unstack(own.b), strict=True):
            found[index][name] = a, b
    return dict(sorted(found.items()))


def with_factors(weights: Weights, params: LoraParams) -> Weights:
    def adapted(layer: Layer, factors: dict[str, tuple[jax.Array, jax.Array]]) -> Layer:
        new = {
            name: LowRank(m, Dense(factors[name][0]), Dense(factors[name][1]), jnp.float32(SCALE))
            for name, m in _matrices(layer)
        }
        projections = {part: new[f"self_attn.{x}_proj"] for part, x in _ATTENTION.items()}
        layer = replace(layer, attention=replace(layer.attention, **projections))  # type: ignore[arg-type]
        prefix, ffn = _dense_ffn(layer)
        if ffn is None:
            return layer
        ffn = Ffn(*(new[f"{prefix}.{part}_proj"] for part in ("gate", "up", "down")))
        return replace(
            layer, ffn=ffn if isinstance(layer.ffn, Ffn) else replace(layer.ffn, shared=ffn)
        )

    own = by_layer(params)
    layers = (adapted(x, own[i]) if i in own else x for i, x in enumerate(weights.layers))
    return replace(weights, layers=tuple(layers))
