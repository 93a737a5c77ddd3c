"""Losses over the vocabulary, at labelled positions only. A negative label marks the others."""

import jax
import jax.numpy as jnp

from cmfjax import kernels


def token_nll(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Negative log-likelihood of each label `[...]` under `logits` `[..., V]`; 0 where ignored."""
    return jnp.where(labels >= 0, kernels.cross_entropy(logits, jnp.maximum(labels, 0)), 0)


def labelled_mean(values: jax.Array, labels: jax.Array) -> jax.Array:
    labelled = labels >= 0
    return jnp.where(labelled, values, 0).sum() / jnp.maximum(labelled.sum(), 1).astype(
        values.dtype
    )
