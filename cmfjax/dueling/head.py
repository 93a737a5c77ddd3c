"""The Flax head, and the link through which one branch informs the next."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from cmfjax.dueling.checks import as_float, check_sizes, expect_shape, per_sample
from cmfjax.dueling.distribution import Streams, expected_q
from cmfjax.dueling.support import branch_supports, is_per_branch

_SMALLEST_RMS = 1e-6


def concat_q(
    trunk: ArrayLike, q: ArrayLike, rms: ArrayLike = 1.0, *, fallback_scale: ArrayLike = 1.0
) -> jax.Array:
    """Append one branch's `q`, `[..., A]`, to `trunk`, `[..., H]`, scaled to have the RMS `rms`.

    A sample whose `q` has an RMS of at most 1e-6 is multiplied by `fallback_scale` instead.
    """
    trunk, q = jnp.asarray(trunk), as_float(q)
    expect_shape("trunk", trunk, (..., None), meaning="features along the last axis")
    batch = trunk.shape[:-1]
    expect_shape("q", q, (*batch, None), meaning="the batch of trunk, then one branch's actions")
    check_sizes(q.shape[-1:])
    mean_square = (q**2).mean(-1)
    usable = mean_square > _SMALLEST_RMS**2
    # The inner where keeps the gradient finite at zero.
    scale = per_sample("rms", rms, batch, 0) * lax.rsqrt(jnp.where(usable, mean_square, 1))
    scale = jnp.where(usable, scale, per_sample("fallback_scale", fallback_scale, batch))
    dtype = trunk.dtype if jnp.issubdtype(trunk.dtype, jnp.floating) else q.dtype
    return jnp.concatenate([trunk, (q * scale[..., None]).astype(dtype)], axis=-1)


def run_head(
    stream: Callable[[str, jax.Array, int], jax.Array],
    branches: Sequence[int],
    chained: bool,
    trunk: jax.Array,
    atoms: Any,
) -> Streams:
    """The head in any framework. `stream(name, x, width)` runs one stream's layers."""
    check_sizes(branches)
    expect_shape("trunk", trunk, (..., None), meaning="features along the last axis")
    first = jnp.asarray(atoms[0] if is_per_branch(atoms) else atoms)
    expect_shape("atoms", first, (..., None), meaning="the position of each atom")
    count = first.shape[-1]
    value = stream("value", trunk, count)
    supports = branch_supports(atoms, value, len(branches))
    features, advantages = trunk, []
    for index, size in enumerate(branches):
        flat = stream(f"advantage_{index}", features, size * count)
        advantages.append(flat.reshape(*trunk.shape[:-1], size, count))
        if chained and index + 1 < len(branches):
            support = jnp.broadcast_to(supports[index], value.shape)
            [q] = expected_q(value, advantages[-1:], support)
            rms = jnp.sqrt((as_float(trunk) ** 2).mean(-1))
            features = concat_q(trunk, *lax.stop_gradient((q, rms)))
    return Streams(value, tuple(advantages))


class DuelingHead(nn.Module):
    """From trunk features `[..., H]` and the atoms to `Streams`."""

    branches: Sequence[int]
    """The number of actions in each branch."""
    hidden: int = 0
    """The width of a ReLU layer in each stream, or 0 for linear streams."""
    chained: bool = False
    """Whether a branch also sees the Q values of the one before, at the trunk's own RMS. No
    gradient flows back through them."""
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, trunk: jax.Array, atoms: Any) -> Streams:
        return run_head(self._stream, self.branches, self.chained, trunk, atoms)

    def _stream(self, name: str, x: jax.Array, width: int) -> jax.Array:
        if self.hidden:
            x = nn.relu(nn.Dense(self.hidden, dtype=self.dtype, name=f"{name}_hidden")(x))
        return nn.Dense(width, dtype=self.dtype, name=name)(x)
