"""The head of a `labels` record of version 1: a discriminant on states, and one on spelling."""

import jax
import jax.numpy as jnp

from cmfjax._numeric.pytrees import pytree

_EXACT = "highest"
_NEIGHBOURS = 3


@pytree
class FirstHead:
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
    """The two discriminants' weights, which calibrate the probabilities; and the lead's."""
    allowance: jax.Array
    """`[D]`: gives back the similarity that capitals or typos take, whatever the topic."""
    examples: jax.Array | None = None
    """`[M, D]`: training prompts, whitened. Their common length is their weight."""
    near_misses: jax.Array | None = None
    """Likewise, of prompts to leave alone."""


def first_scores(
    head: FirstHead, states: jax.Array, spelling: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Similarity is the cosine to the likeliest label, plus a share of its lead over the next,
    plus the allowance, plus nearness to the closest examples, less that to the near misses.
    """
    x = (states - head.centre[None]) * head.scales[None]
    along = jnp.dot(x, head.basis.T, precision=_EXACT) * head.gains[None]
    white = x + jnp.dot(along, head.basis, precision=_EXACT)
    products, lengths = jnp.dot(white, head.means.T, precision=_EXACT), _lengths(head.means)
    weighted = spelling * head.rarity[None]
    by_spelling = jnp.dot(weighted, head.lexicon, precision=_EXACT) / _lengths(weighted)[:, None]
    logits = head.mix[0] * (products - lengths[None] ** 2 / 2) + head.mix[1] * by_spelling
    length = _lengths(white)
    cosines = products / lengths[None] / length[:, None]
    top, order = jax.lax.top_k(logits, 2)
    cosine, lead = jnp.take_along_axis(cosines, order[:, :1], 1)[:, 0], top[:, 0] - top[:, 1]
    allowed = jnp.dot(x, head.allowance, precision=_EXACT)
    familiar = (_nearness(white, head.examples) - _nearness(white, head.near_misses)) / length
    return jax.nn.softmax(logits), cosine + head.mix[2] * lead + allowed + familiar


def _nearness(white: jax.Array, known: jax.Array | None) -> jax.Array | float:
    if known is None:
        return 0.0
    products = jnp.dot(white, known.T, precision=_EXACT)
    return jax.lax.top_k(products, min(_NEIGHBOURS, len(known)))[0].mean(1)


def _lengths(rows: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(rows).sum(1) + 1e-12)
