"""Resonance routing: a token goes to the expert whose subspace reconstructs it best."""

import os
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from cmfjax.errors import InputError
from cmfjax.files import Json

_MOUNTED = {"active": ("active",), "all": ("active", "quarantine", "stale_regate"), "off": ()}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Growth:
    """Which `expert_append` records run, and whether their shells apply."""

    mode: str = "active"
    shell: bool = True

    def __post_init__(self) -> None:
        if self.mode not in _MOUNTED:
            raise InputError(f"unknown growth mode {self.mode!r}; choose {', '.join(_MOUNTED)}")

    @classmethod
    def from_environment(cls, mode: str | None = None) -> "Growth":
        shell = os.environ.get("CMF_GROWTH_SHELL", "on").strip().lower() not in ("off", "0")
        return cls((mode or os.environ.get("CMF_GROWTH") or "active").strip().lower(), shell)

    def mounted(self, header: Json, layer: int) -> list[tuple[str, str]]:
        """The record and the tensor prefix of each grown expert that runs in `layer`."""
        experts, index = [], (header["arch"].get("moe") or {}).get("num_experts", 0)
        for skill in header.get("skills", []):
            if skill.get("kind") == "expert_append" and layer in skill["layers"]:
                bank, count = (
                    f"skill.{skill['id']}.model.layers.{layer}.mlp.experts",
                    skill["experts"]["count"],
                )
                if skill.get("status") in _MOUNTED[self.mode]:
                    experts += [(skill["id"], f"{bank}.{index + n}") for n in range(count)]
                index += count
        return experts
