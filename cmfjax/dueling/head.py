"""The Flax heads, and the link through which one branch informs the next."""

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
from cmfjax.dueling.values import mean_q
from cmfjax.errors import InputError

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
    rms: ArrayLike | None,
) -> Streams:
    """The head in any framework. `stream(name, x, width)` runs one stream's layers.

    A head that gives returns has their number in place of `atoms`.
    """
    check_sizes(branches)
    expect_shape("trunk", trunk, (..., None), meaning="features along the last axis")
    if isinstance(atoms, int):
        if atoms < 1:
            raise InputError(f"a head needs at least one quantile, not {atoms}")
        value, supports = stream("value", trunk, atoms), None
    else:
        first = jnp.asarray(atoms[0] if is_per_branch(atoms) else atoms)
        expect_shape("atoms", first, (..., None), meaning="the position of each atom")
        value = stream("value", trunk, first.shape[-1])
        supports = branch_supports(atoms, value, len(branches))
    features, advantages, count = trunk, [], value.shape[-1]
    for index, size in enumerate(branches):
        flat = stream(f"advantage_{index}", features, size * count)
        advantages.append(flat.reshape(*trunk.shape[:-1], size, count))
        if chained and index + 1 < len(branches):
            last = value, advantages[-1:]
            support = supports and jnp.broadcast_to(supports[index], value.shape)
            [q] = mean_q(*last) if support is None else expected_q(*last, support)
            scale = jnp.sqrt((as_float(trunk) ** 2).mean(-1)) if rms is None else rms
            features = concat_q(trunk, *lax.stop_gradient((q, scale)))
    return Streams(value, tuple(advantages))


class _Head(nn.Module):
    branches: Sequence[int]
    """The number of actions in each branch."""
    hidden: int = 0
    """The width of a ReLU layer in each stream, or 0 for linear streams."""
    chained: bool = False
    """Whether a branch also sees the Q values of the one before, at `rms` or else at each trunk's
    own. No gradient flows back through them."""
    dtype: DTypeLike | None = None

    def _stream(self, name: str, x: jax.Array, width: int) -> jax.Array:
        if self.hidden:
            x = nn.relu(nn.Dense(self.hidden, dtype=self.dtype, name=f"{name}_hidden")(x))
        return nn.Dense(width, dtype=self.dtype, name=name)(x)


class DuelingHead(_Head):
    """From trunk features `[..., H]` and the atoms to `Streams` of logits."""

    @nn.compact
    def __call__(self, trunk: jax.Array, atoms: Any, rms: ArrayLike | None = None) -> Streams:
        return run_head(self._stream, self.branches, self.chained, trunk, atoms, rms)


class QuantileHead(_Head):
    """From trunk features `[..., H]` to `Streams` of returns."""

    quantiles: int = 32

    @nn.compact
    def __call__(self, trunk: jax.Array, rms: ArrayLike | None = None) -> Streams:
        return run_head(self._stream, self.branches, self.chained, trunk, self.quantiles, rms)


class ScalarHead(QuantileHead):
    """The first dueling head: one return for each action, on a last axis of 1."""

    quantiles: int = 1
