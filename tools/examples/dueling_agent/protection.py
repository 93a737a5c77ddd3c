"""Chosen states whose greedy actions must survive training."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import Partial

from cmfjax.errors import InputError
from cmfjax.training import Anchors, Bounds, Guard

_MOST_FITTING_STEPS = 2000


class Protection:
    """Each branch of each protected state is one anchor, whose logits are its Q values."""

    def __init__(self, config, task, q_values):
        size, branches = task.observation_size, task.branches
        for state, actions in zip(config.protected_states, config.protected_actions, strict=True):
            if len(state) != size:
                raise InputError(f"the protected state {list(state)} must have {size} numbers")
            if len(actions) != len(branches) or not set(actions) <= set(range(branches[0])):
                raise InputError(
                    f"the protected actions {list(actions)} must be {len(branches)} of the whole "
                    f"numbers from 0 to {branches[0] - 1}, one for each branch"
                )
        self.config, self.q_values = config, q_values
        self.active = bool(config.protected_states)
        # With nothing to protect, the guard still watches one state for NaN and sudden drift.
        self.states = jnp.array(config.protected_states or [[0] * size], jnp.float32)
        self.labels = jnp.array(
            config.protected_actions or [[0] * len(branches)], jnp.int32
        ).ravel()

    def guard(self, optimizer):
        anchors = Anchors(Partial(self.scores), Partial(lambda scores: scores), self.labels)
        bounds = Bounds(retention=0.0 if self.active else -1.0)
        # Checking every step means that the agent never acts on parameters that were not judged.
        return Guard(optimizer, anchors, bounds)

    def scores(self, params):
        return jnp.stack(self.q_values(params, self.states), axis=1).reshape(len(self.labels), -1)

    def kept(self, params):
        return (self.scores(params).argmax(-1) == self.labels).all()

    def hinge(self, params):
        scores = self.scores(params)
        chosen = jax.nn.one_hot(self.labels, scores.shape[-1], dtype=bool)
        lead = jnp.where(chosen, scores, 0).sum(-1) - jnp.where(chosen, -jnp.inf, scores).max(-1)
        return jax.nn.relu(self.config.protect_margin - lead).mean()

    def establish(self, params):
        """Fit until the protected actions lead, since a guard keeps only what the start had."""
        optimizer = optax.adam(1e-3)

        def unmet(carry):
            step, params, _ = carry
            return (step < _MOST_FITTING_STEPS) & (self.hinge(params) > 0)

        def fit(carry):
            step, params, state = carry
            updates, state = optimizer.update(jax.grad(self.hinge)(params), state)
            return step + 1, optax.apply_updates(params, updates), state

        return lax.while_loop(unmet, fit, (0, params, optimizer.init(params)))[1]
