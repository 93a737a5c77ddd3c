"""The direction of a step, before the learning rate."""

import math

import jax
import jax.numpy as jnp
import optax

_MOMENTUM, _TURNS = 0.85, 4
# About the size of Adam's steps, so that a learning rate means the same for both.
_ROOT_MEAN_SQUARE = 0.3


def adam() -> optax.GradientTransformation:
    return optax.scale_by_adam(b2=0.99)


def muon() -> optax.GradientTransformation:
    """Every rank of a LoRA factor learns at one speed, where under Adam a few of them dominate."""
    even = optax.stateless_with_tree_map(lambda update, _: orthogonalised(update))
    return optax.chain(optax.trace(_MOMENTUM, nesterov=True), even)


def orthogonalised(matrices: jax.Array) -> jax.Array:
    """`[..., rows, columns]` with the same singular vectors, and nearly equal singular values."""
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    # With no momentum of its own, so that it keeps no state.
    even = optax.contrib.scale_by_muon(
        ns_steps=_TURNS, beta=0, eps=1e-12, nesterov=False, weight_dimension_numbers=axes
    )
    # The turns need little precision, and a GPU's products are far faster in bfloat16.
    x = matrices if jax.default_backend() == "cpu" else matrices.astype(jnp.bfloat16)
    turned = even.update(x, even.init(x))[0].astype(matrices.dtype)
    return turned * (_ROOT_MEAN_SQUARE * math.sqrt(max(matrices.shape[-2:])))
