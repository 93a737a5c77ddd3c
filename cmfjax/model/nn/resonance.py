"""Resonance routing: a token goes to the expert whose subspace reconstructs it best."""

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax._numeric.pytrees import pytree


@pytree
class Resonance:
    """One descriptor for each expert: `[E, H]`, `[E, rank, H]`, `[E]` and `[E]`."""

    means: jax.Array
    bases: jax.Array
    biases: jax.Array
    shells: jax.Array
    """The largest error at which an expert competes. Infinite for the trunk's."""

    def errors(self, x: jax.Array) -> jax.Array:
        """`[..., E]`. One expert at a time, so that growing more changes no bit of the others."""

        def of_expert(descriptor: tuple[jax.Array, jax.Array]) -> jax.Array:
            offset = x - jnp.broadcast_to(descriptor[0], x.shape)
            inside = jnp.matmul(
                offset.reshape(-1, x.shape[-1]), descriptor[1].T, precision="highest"
            )
            return jnp.square(offset).sum(-1) - jnp.square(inside).sum(-1).reshape(x.shape[:-1])

        return jnp.moveaxis(lax.map(of_expert, (self.means, self.bases)), 0, -1)

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        errors = self.errors(x)
        biases, shells = (jnp.broadcast_to(v, errors.shape) for v in (self.biases, self.shells))
        return jnp.where(errors <= shells, biases - errors, -jnp.inf)
