"""Losses over the vocabulary, at labelled positions only. A negative label marks the others."""

import chex
import jax
import jax.numpy as jnp
import optax


def token_nll(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Negative log-likelihood of each label `[...]` under `logits` `[..., V]`; 0 where ignored."""
    chex.assert_shape(labels, logits.shape[:-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return jnp.where(labels >= 0, losses, 0)


def token_kl(reference: jax.Array, logits: jax.Array) -> jax.Array:
    """KL(reference ‖ logits) at each position, for two arrays of logits `[..., V]`."""
    chex.assert_equal_shape([reference, logits])
    target = jax.nn.log_softmax(jax.lax.stop_gradient(reference))
    return (jnp.exp(target) * (target - jax.nn.log_softmax(logits))).sum(-1)


def labelled_mean(values: jax.Array, labels: jax.Array) -> jax.Array:
    labelled = labels >= 0
    return jnp.where(labelled, values, 0).sum() / jnp.maximum(labelled.sum(), 1).astype(
        values.dtype
    )
