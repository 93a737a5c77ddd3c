"""The router's decision as a pure, batched function: the backbone unless a skill clearly wins."""

import enum
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cmfjax import devices, kernels
from cmfjax._numeric.pytrees import pytree
from cmfjax._numeric.shapes import expect_shape
from cmfjax.routing.descriptors import Descriptor


class Outcome(enum.IntEnum):
    """The first check that applied, in the order they are made."""

    DEGENERATE = 0
    NO_ROUTABLE_SKILL = 1
    BACKBONE_NEAREST = 2
    NOT_ROUTABLE = 3
    NOVEL = 4
    MARGIN_NOT_BEATEN = 5
    ACCEPTED = 6


@pytree
class Router:
    """Row 0 describes the backbone's prompts, and each later row one skill's."""

    means: jax.Array
    bases: jax.Array
    """`[classes, rank, H]`, padded with zero rows to the largest rank."""
    err_means: jax.Array
    err_stds: jax.Array
    routable: jax.Array
    margin: jax.Array
    """One number, or one for each class, since a table may ask for more."""
    temperature: jax.Array
    novelty_theta: jax.Array

    @classmethod
    def build(
        cls,
        descriptors: Sequence[Descriptor],
        routable: Sequence[bool],
        margin: float | Sequence[float],
        temperature: float,
        novelty_theta: float,
    ) -> "Router":
        rank = max(len(d.basis) for d in descriptors)
        arrays = (
            [d.mean for d in descriptors],
            [np.pad(d.basis, ((0, rank - len(d.basis)), (0, 0))) for d in descriptors],
            [d.err_mean for d in descriptors],
            [d.err_std for d in descriptors],
        )
        means, bases, err_means, err_stds = (jnp.asarray(np.array(a, np.float32)) for a in arrays)
        scalars = (
            jnp.asarray(np.array(x, np.float32)) for x in (margin, temperature, novelty_theta)
        )
        return cls(means, bases, err_means, err_stds, jnp.asarray(np.array(routable)), *scalars)


@pytree
class Scores:
    target: jax.Array
    """The row that runs: 0 for the backbone."""
    outcome: jax.Array
    winner: jax.Array
    """The nearest row, whether or not it runs."""
    errors: jax.Array
    """`[classes]`: squared distance from each class, over the squared length of φ."""
    novelty: jax.Array


def novelty_of(
    errors: ArrayLike, err_mean: ArrayLike, err_std: ArrayLike, temperature: ArrayLike
) -> jax.Array:
    """From 0 to 1: how unusual the smallest error is for its class, and how close the next is."""
    raw = jnp.asarray(errors)
    nearest, runner_up = raw.min(), raw.at[raw.argmin()].set(jnp.inf).min()
    confidence = jax.nn.softmax(-raw / jnp.maximum(temperature, 1e-3)).max()
    gap = 1 / (1 + nearest) - 1 / (1 + runner_up)
    z = (nearest - err_mean) / jnp.maximum(err_std, 1e-4)
    return 0.5 * jax.nn.sigmoid(z) + 0.25 / (1 + 8 * gap) + 0.25 * (1 - confidence)


def _decide_one(router: Router, phi: jax.Array, raw: jax.Array) -> Scores:
    length = jnp.square(phi).sum()
    errors = raw / jnp.maximum(length, 1e-12)

    winner = jnp.argmin(raw).astype(jnp.int32)
    novelty = novelty_of(raw, router.err_means[winner], router.err_stds[winner], router.temperature)

    # Each test is written as what must hold, so that NaN fails it.
    passed = jnp.stack(
        [
            (length > 1e-12) & jnp.isfinite(length),
            router.routable[1:].any(),
            winner != 0,
            router.routable[winner],
            novelty <= router.novelty_theta,
            (errors + jnp.broadcast_to(router.margin, errors.shape))[winner] < errors[0],
            False,
        ]
    )
    outcome = jnp.argmin(passed).astype(jnp.int32)
    return Scores(
        jnp.where(outcome == Outcome.ACCEPTED.value, winner, 0), outcome, winner, errors, novelty
    )


def _decide_rows(router: Router, phi: jax.Array) -> Scores:
    raw = kernels.reconstruction_errors(phi, router.means, router.bases)
    return jax.vmap(_decide_one, (None, 0, 0))(router, phi, raw)


@jax.jit
def decide(router: Router, phi: jax.Array) -> Scores:
    """Route a batch of φ `[B, H]`. Every field of the result has a leading `B`."""
    chex.assert_rank(router.means, 2)
    classes, width = router.means.shape
    chex.assert_shape(phi, (None, width))
    chex.assert_shape(router.bases, (classes, None, width))
    chex.assert_shape([router.err_means, router.err_stds, router.routable], (classes,))
    expect_shape("margin", router.margin, (), (classes,), meaning="one, or one for each class")
    chex.assert_shape([router.temperature, router.novelty_theta], ())
    layout = devices.current()
    return layout.whole(layout.map_rows(_decide_rows, router, phi))


def decide_all(router: Router, phi: np.ndarray, batch: int = 64) -> Scores:
    """`decide` in batches of one size, so that no score depends on how many prompts there are."""
    batch *= devices.current().count
    padded = np.pad(phi.astype(np.float32), ((0, -len(phi) % batch), (0, 0)))
    parts = [decide(router, padded[start : start + batch]) for start in range(0, len(phi), batch)]
    return jax.tree.map(lambda *x: np.concatenate(x)[: len(phi)], *parts)
