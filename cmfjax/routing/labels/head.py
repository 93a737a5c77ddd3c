"""The label head as a pure function: a discriminant on hidden states, plus one on spelling."""

import chex
import jax
import jax.numpy as jnp

from cmfjax.pytrees import pytree

_EXACT = "highest"


@pytree
class LabelHead:
    """For `K` labels, `D` values of state and `F` spelling features."""

    centre: jax.Array
    scales: jax.Array
    basis: jax.Array
    """`[rank, D]`: the directions in which one label's prompts vary most."""
    gains: jax.Array
    """`[rank]`: what whitening adds along each, as a share. They are negative."""
    means: jax.Array
    """`[K, D]`, whitened."""
    rarity: jax.Array
    lexicon: jax.Array
    """`[F, K]`."""
    mix: jax.Array
    """The weights of the two discriminants, fitted so that the probabilities are calibrated."""


@jax.jit
def classify(
    head: LabelHead, states: jax.Array, spelling: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Probabilities `[B, K]`, and the cosine `[B]` between each prompt and its likeliest label.

    Args:
        states: `[B, D]`: φ at each of the head's layers, side by side.
        spelling: `[B, F]`, of zeros and ones.
    """
    chex.assert_shape(states, (None, len(head.centre)))
    chex.assert_shape(spelling, (len(states), len(head.rarity)))
    x = (states - head.centre[None]) * head.scales[None]
    along = jnp.dot(x, head.basis.T, precision=_EXACT) * head.gains[None]
    white = x + jnp.dot(along, head.basis, precision=_EXACT)
    products, lengths = jnp.dot(white, head.means.T, precision=_EXACT), _lengths(head.means)
    weighted = spelling * head.rarity[None]
    by_spelling = jnp.dot(weighted, head.lexicon, precision=_EXACT) / _lengths(weighted)[:, None]
    logits = head.mix[0] * (products - lengths[None] ** 2 / 2) + head.mix[1] * by_spelling
    cosines = products / lengths[None] / _lengths(white)[:, None]
    return jax.nn.softmax(logits), jnp.take_along_axis(cosines, logits.argmax(1)[:, None], 1)[:, 0]


def _lengths(rows: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(rows).sum(1) + 1e-12)
