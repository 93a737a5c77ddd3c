"""Running a low-rank adapter: the backbone's matrix stays as it is, and a thin product is added."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cmfjax import cmf
from cmfjax.cmf.lora import factor_names
from cmfjax.model.linear import Dense, Linear


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lora:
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


def read_factors(file: cmf.CmfFile, skill_id: str) -> dict[str, tuple[Linear, Linear, jax.Array]]:
    """`Lora`'s own fields, by the name of the trunk matrix that each adapts."""
    factors: dict[str, tuple[Linear, Linear, jax.Array]] = {}
    for module in file.skill(skill_id)["lora"]["modules"]:
        a, b = (
            Dense(jnp.asarray(file.dequantize(f"skill.{skill_id}.{leaf}").T))
            for leaf in factor_names(module["name"])
        )
        factors[f"{module['name']}.weight"] = (a, b, jnp.float32(module["scale"]))
    return factors
