"""The label head as a pure function: kernel ridge regression on meaning and on spelling."""

from dataclasses import field

import chex
import jax
import jax.numpy as jnp

from cmfjax._numeric.pytrees import STATIC, pytree
from cmfjax.model.encoder.network import unit
from cmfjax.routing.labels.first_head import FirstHead, first_scores

_EXACT = "highest"
NEIGHBOURS = 3


@pytree
class LabelHead:
    """For `K` labels, `D` values of state, `F` spelling features and `M` remembered prompts."""

    centre: jax.Array
    scales: jax.Array
    examples: jax.Array
    """`[M, D]`: states, centred and scaled, at unit length. Any near misses come last."""
    sharpness: jax.Array
    """How fast an example's say falls with its distance."""
    weights: jax.Array
    """`[M, K]`: what each example says for each label."""
    rarity: jax.Array
    lexicon: jax.Array
    """`[F, K]`: what each piece of spelling says."""
    calibration: jax.Array
    """A label's logit is these three times its score, its gap to the best score, and 1."""
    blend: jax.Array
    """The weights, in similarity, of the best score and of the cosine to the nearest examples."""
    allowance: jax.Array
    """`[D]`: gives back the similarity that typos or a greeting take, whatever the topic."""
    near_misses: int = field(default=0, metadata=STATIC)
    several: bool = field(default=False, metadata=STATIC)
    """Whether a prompt may have several labels, each with a probability of its own."""


@jax.jit
def classify(
    head: LabelHead | FirstHead, states: jax.Array, spelling: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Probabilities `[B, K]`, and the similarity `[B]` of each prompt to what the head has seen.

    Args:
        states: `[B, D]`: φ from each of the head's sources, side by side.
        spelling: `[B, F]`, of zeros and ones.
    """
    chex.assert_shape(states, (None, len(head.centre)))
    chex.assert_shape(spelling, (len(states), len(head.rarity)))
    if isinstance(head, FirstHead):
        return first_scores(head, states, spelling)
    x = unit((states - head.centre[None]) * head.scales[None])
    cosines = jnp.dot(x, head.examples.T, precision=_EXACT)
    scores = jnp.dot(jnp.exp(head.sharpness[0] * (cosines - 1)), head.weights, precision=_EXACT)
    scores += jnp.dot(unit(spelling * head.rarity[None]), head.lexicon, precision=_EXACT)
    best, own = scores.max(1, keepdims=True), len(head.examples) - head.near_misses
    by_score, by_gap, bias = head.calibration
    logits = by_score * scores + by_gap * (scores - best) + bias
    nearness = jax.lax.top_k(cosines[:, :own], min(NEIGHBOURS, own))[0].mean(1)
    similarity = head.blend[0] * best[:, 0] + head.blend[1] * nearness
    similarity += jnp.dot(x, head.allowance, precision=_EXACT)
    return jax.nn.sigmoid(logits) if head.several else jax.nn.softmax(logits), similarity
