"""Running a low-rank adapter: the backbone's matrix stays as it is, and a thin product is added."""

import jax
import jax.numpy as jnp

from cmfjax._numeric.pytrees import pytree
from cmfjax.model.linear.dense import Linear


@pytree
class LowRank:
    """`W + scale * B @ A`, with `W` in whatever form the backbone holds it."""

    inner: Linear
    a: Linear
    b: Linear
    scale: jax.Array

    def __call__(self, x: jax.Array, precision: str) -> jax.Array:
        return self.inner(x, precision) + self.b(self.a(x, precision), precision) * self.scale

    def rows(self, indices: jax.Array) -> jax.Array:
        b = self.b.rows(indices)
        update = jnp.tensordot(b, self.a.rows(jnp.arange(b.shape[-1])), 1, precision="highest")
        return self.inner.rows(indices) + update * self.scale
