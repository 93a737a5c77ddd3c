"""Cross-entropy and KL from hidden states and a head, with a bounded number of logits.

Rows go through the head in chunks. A row's loss depends on its own state alone, so each chunk finds
its gradient at once and drops its logits, and under a frozen head nothing is computed twice. The
products are the head's own, in its precision; the passes over the logits are those of `entropy`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval

from cmfjax import devices
from cmfjax._numeric.integers import ceil_div
from cmfjax.kernels.dispatch import Impl
from cmfjax.kernels.entropy import cross_entropy, kl_divergence

Head: TypeAlias = Callable[[jax.Array], jax.Array]
"""A pytree, such as a `jax.tree_util.Partial`, from `[..., H]` to logits."""
Loss: TypeAlias = Callable[[Head, jax.Array, jax.Array], jax.Array]


def usual_logits() -> int:
    """On one device at once: enough to keep a GPU busy. A CPU is faster with fewer."""
    return 1 << (25 if jax.default_backend() == "cpu" else 27)


def linear_cross_entropy(
    head: Head,
    hidden: jax.Array,
    labels: jax.Array,
    *,
    most_logits: int | None = None,
    impl: Impl = "auto",
) -> jax.Array:
    """`cross_entropy(head(hidden), labels)`."""
    chex.assert_shape(labels, hidden.shape[:-1])

    def loss(head: Head, hidden: jax.Array, labels: jax.Array) -> jax.Array:
        return cross_entropy(head(hidden), labels, impl=impl)

    return _in_chunks(loss, head, hidden, labels, most_logits or usual_logits())


def linear_kl_divergence(
    head: Head,
    target: jax.Array,
    hidden: jax.Array,
    *,
    most_logits: int | None = None,
    impl: Impl = "auto",
) -> jax.Array:
    """`kl_divergence(head(target), head(hidden))`. `target` gets no gradient."""
    chex.assert_equal_shape([target, hidden])

    def loss(head: Head, hidden: jax.Array, target: jax.Array) -> jax.Array:
        return kl_divergence(lax.stop_gradient(head(target)), head(hidden), impl=impl)

    most = (most_logits or usual_logits()) // 2
    return _in_chunks(loss, head, hidden, lax.stop_gradient(target), most)


def _in_chunks(
    loss: Loss, head: Head, hidden: jax.Array, other: jax.Array, most_logits: int
) -> jax.Array:
    positions, rows = hidden.shape[:-1], hidden[..., 0].size
    vocabulary = jax.eval_shape(lambda head, x: head(x), head, hidden).shape[-1]
    most = max(most_logits // vocabulary, 1) * devices.current().count
    if rows <= most:
        return loss(head, hidden, other)
    chunks = ceil_div(rows, most)
    size = ceil_div(rows, chunks)

    def cut(x: jax.Array) -> jax.Array:
        flat = x.reshape(rows, *x.shape[len(positions) :])
        padded = jnp.pad(flat, [(0, chunks * size - rows)] + [(0, 0)] * (flat.ndim - 1))
        return padded.reshape(chunks, size, *flat.shape[1:])

    return _each_chunk(loss, head, cut(hidden), cut(other)).reshape(-1)[:rows].reshape(positions)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _each_chunk(loss: Loss, head: Head, hidden: jax.Array, other: jax.Array) -> jax.Array:
    return lax.map(lambda chunk: loss(head, *chunk), (hidden, other))


@partial(_each_chunk.defjvp, symbolic_zeros=True)
def _each_chunk_tangent(loss: Loss, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    head, hidden, other = primals
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[0])):
        # A head that learns needs every chunk's logits again.
        def again(head: Head, hidden: jax.Array) -> jax.Array:
            return lax.map(jax.checkpoint(lambda chunk: loss(head, *chunk)), (hidden, other))

        return jax.jvp(again, (head, hidden), jax.tree.map(_dense, tuple(tangents[:2])))

    def with_slopes(chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        losses, backward = jax.vjp(lambda rows: loss(head, rows, chunk[1]), chunk[0])
        return losses, backward(jnp.ones_like(losses))[0]

    losses, slopes = lax.map(with_slopes, (hidden, other))
    return losses, (slopes * _dense(tangents[1])).sum(-1, dtype=losses.dtype)


def _dense(tangent: Any) -> Any:
    return zeros_like_aval(tangent.aval) if isinstance(tangent, SymbolicZero) else tangent
