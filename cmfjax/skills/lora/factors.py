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
from cmfjax.model.nn.names import MATRICES
from cmfjax.model.nn.weights import Ffn, Layer, Weights

SCALE = 2.0
"""What peft calls alpha / rank."""
# These give one number for each head, which is less than a factor's rank.
_LEFT_ALONE = ("decay", "rate")


@pytree
class Factors:
    """One matrix's factors in every layer that has it. Few large arrays compile far faster."""

    a: jax.Array
    """`[layers, in, rank]`."""
    b: jax.Array
    """`[layers, rank, out]`."""
    layers: tuple[int, ...] = field(metadata=STATIC)


LoraParams = dict[str, Factors]
"""By the matrix's name within a layer, such as `self_attn.q_proj`.

Where layers differ in its size, those of each further size have that name with one more `+`.
"""


def _dense_ffn(layer: Layer) -> tuple[str, Ffn | None]:
    """Routed experts are left alone, since each sees too few of the examples."""
    if isinstance(layer.ffn, Ffn):
        return "mlp", layer.ffn
    return "mlp.shared_expert", layer.ffn.shared


def _mixer_names(layer: Layer) -> dict[str, str]:
    names = MATRICES[type(layer.attention)].items()
    return {f: name for f, name in names if f not in _LEFT_ALONE and getattr(layer.attention, f)}


def _matrices(layer: Layer) -> Iterator[tuple[str, Linear]]:
    for part, name in _mixer_names(layer).items():
        yield name, getattr(layer.attention, part)
    prefix, ffn = _dense_ffn(layer)
    for part in ("gate", "up", "down") if ffn else ():
        yield f"{prefix}.{part}_proj", getattr(ffn, part)


def _sides(matrix: Linear) -> tuple[int, int]:
    row, column = _row_and_column.eval_shape(matrix)
    return row.shape[1], column.shape[1]


@jax.jit
def _row_and_column(matrix: Linear) -> tuple[jax.Array, jax.Array]:
    row = matrix.rows(jnp.zeros(1, jnp.int32))
    return row, matrix(row, "highest")


def initial_factors(weights: Weights, layers: range, rank: int, seed: int) -> LoraParams:
    """B is zero, so the skill starts as the backbone."""
    rng = np.random.default_rng(seed)

    by_name: dict[str, dict[tuple[int, int], list[int]]] = defaultdict(dict)
    for index in layers:
        for name, matrix in _matrices(weights.layers[index]):
            by_name[name].setdefault(_sides(matrix), []).append(index)

    def start(inputs: int, outputs: int, matrices: list[int]) -> Factors:
        a = rng.uniform(-1, 1, (len(matrices), inputs, rank)) / np.sqrt(inputs)
        b = jnp.zeros((len(matrices), rank, outputs), jnp.float32)
        return Factors(jnp.asarray(a, jnp.float32), b, tuple(matrices))

    return {
        name + "+" * number: start(*sides, matrices)
        for name, sizes in by_name.items()
        for number, (sides, matrices) in enumerate(sizes.items())
    }


def by_layer(params: LoraParams) -> dict[int, dict[str, tuple[jax.Array, jax.Array]]]:
    found: dict[int, dict[str, tuple[jax.Array, jax.Array]]] = defaultdict(dict)
    for name, own in params.items():
        for index, a, b in zip(own.layers, jnp.unstack(own.a), jnp.unstack(own.b), strict=True):
            found[index][name.rstrip("+")] = a, b
    return dict(sorted(found.items()))


def with_factors(weights: Weights, params: LoraParams) -> Weights:
    def adapted(layer: Layer, factors: dict[str, tuple[jax.Array, jax.Array]]) -> Layer:
        new = {
            name: LowRank(m, Dense(factors[name][0]), Dense(factors[name][1]), jnp.float32(SCALE))
            for name, m in _matrices(layer)
        }
        projections = {field: new[name] for field, name in _mixer_names(layer).items()}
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
