"""The direction of a step, before the learning rate."""

import math

import jax
import jax.numpy as jnp
import optax

_MOMENTUM, _TURNS = 0.85, 4
# Muon's quintic, which takes every singular value near 1 in a few turns.
_QUINTIC = 3.4445, -4.775, 2.0315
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
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (jnp.linalg.norm(matrices, axis=(-2, -1), keepdims=True) + 1e-12)
    x = x if jax.default_backend() == "cpu" else x.astype(jnp.bfloat16)
    first, third, fifth = _QUINTIC
    for _ in range(_TURNS):
        gram = x @ x.mT
        x = first * x + (third * gram + fifth * gram @ gram) @ x
    return x.astype(matrices.dtype) * (_ROOT_MEAN_SQUARE * math.sqrt(x.shape[-1]))
