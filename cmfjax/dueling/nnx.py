"""The dueling head for Flax NNX. It stands apart, since NNX does not import on every JAX."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from cmfjax.dueling.checks import check_sizes, expect_shape
from cmfjax.dueling.distribution import Streams
from cmfjax.dueling.head import run_head

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        f"flax.nnx does not import under jax {jax.__version__}. It does with jax 0.10.2 and "
        "flax 0.12; cmfjax.dueling.DuelingHead, for Linen, works with both"
    ) from error


class DuelingHead(nnx.Module):
    """`cmfjax.dueling.DuelingHead` for a trunk of width `features`, with the same layer names.

    Called with no atoms, it is the `QuantileHead`, or with an `atom_count` of 1 the `ScalarHead`.
    """

    def __init__(
        self,
        features: int,
        branches: Sequence[int],
        atom_count: int,
        *,
        hidden: int = 0,
        chained: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(branches)
        self.features, self.branches, self.atom_count = features, tuple(branches), atom_count
        self.hidden, self.chained = hidden, chained
        streams = {"value": (features, atom_count)}
        for index, size in enumerate(branches):
            linked = branches[index - 1] if chained and index else 0
            streams[f"advantage_{index}"] = (features + linked, size * atom_count)
        for name, (width, outputs) in streams.items():
            if hidden:
                setattr(self, f"{name}_hidden", nnx.Linear(width, hidden, dtype=dtype, rngs=rngs))
            setattr(self, name, nnx.Linear(hidden or width, outputs, dtype=dtype, rngs=rngs))

    def __call__(
        self, trunk: jax.Array, atoms: Any = None, rms: ArrayLike | None = None
    ) -> Streams:
        expect_shape("trunk", trunk, (..., self.features), meaning="the head's features")
        atoms = self.atom_count if atoms is None else atoms
        return run_head(self._stream, self.branches, self.chained, trunk, atoms, rms)

    def _stream(self, name: str, x: jax.Array, _: int) -> jax.Array:
        if self.hidden:
            x = nnx.relu(getattr(self, f"{name}_hidden")(x))
        return getattr(self, name)(x)
