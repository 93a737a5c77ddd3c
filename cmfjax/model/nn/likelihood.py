"""Tokens' log-probabilities, without the whole array of logits."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from cmfjax._numeric.shapes import expect_shape
from cmfjax.errors import InputError
from cmfjax.kernels.linear_entropy import Head, linear_cross_entropy
from cmfjax.model.nn.config import ModelConfig
from cmfjax.model.nn.forward import hidden_states, readout
from cmfjax.model.nn.weights import Weights


def head_of(config: ModelConfig, weights: Weights) -> Head:
    return Partial(partial(readout, config), replace(weights, layers=()))


def label_log_probs(
    config: ModelConfig, weights: Weights, hidden: jax.Array, labels: jax.Array
) -> jax.Array:
    """Of each label `[...]` after its state `[..., H]`. It is 0 where the label is negative."""
    expect_shape("labels", labels, hidden.shape[:-1], meaning="the token after each position")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise InputError(f"labels must be integers, not {labels.dtype}")
    if not isinstance(labels, jax.core.Tracer) and np.max(np.asarray(labels)) >= config.vocab:
        raise InputError(f"the label {labels.max()} is outside 0 to {config.vocab - 1}")
    with config.applied():
        losses = linear_cross_entropy(head_of(config, weights), hidden, jnp.maximum(labels, 0))
    return jnp.where(labels >= 0, -losses, 0)


def token_log_probs(
    config: ModelConfig, weights: Weights, tokens: jax.Array, labels: jax.Array, **how: Any
) -> jax.Array:
    """`label_log_probs` `[B, T]` of `hidden_states`, whose keywords it takes.

    A label is the token that should follow its position, so shift them yourself.
    """
    return label_log_probs(config, weights, hidden_states(config, weights, tokens, **how), labels)
