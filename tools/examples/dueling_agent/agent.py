"""The learner. A whole round of acting, replay and guarded updates is one compiled program."""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax

from cmfjax import dueling
from cmfjax.training import GuardState

from .protection import Protection
from .replay import Replay, Transition
from .task import Task


class Network(nn.Module):
    branches: tuple[int, ...]
    width: int

    @nn.compact
    def __call__(self, observations, atoms):
        x = nn.relu(nn.Dense(self.width)(observations))
        x = nn.relu(nn.Dense(self.width)(x))
        return dueling.DuelingHead(self.branches, chained=True)(x, atoms)


class State(NamedTuple):
    """Everything a run needs to continue."""

    learner: GuardState
    target_params: Any
    replay: Replay
    observation: jax.Array
    environment: Any
    diagnostics: dueling.Diagnostics
    key: jax.Array


class Agent:
    def __init__(self, config):
        self.config = config
        self.task = Task(config.environment, config.levels)
        self.atoms = dueling.linear_atoms(config.lowest_return, config.highest_return, config.atoms)
        self.network = Network(self.task.branches, config.width)
        self.protection = Protection(config, self.task, self.q_values)
        self.guard = self.protection.guard(optax.adam(config.learning_rate, eps=1e-5))

    def streams(self, params, observations):
        return self.network.apply(params, observations, self.atoms)

    def q_values(self, params, observations):
        return dueling.expected_q(*self.streams(params, observations), self.atoms)

    @partial(jax.jit, static_argnums=0)
    def init(self, key):
        config, branch_count = self.config, len(self.task.branches)
        key, params_key, reset_key = jax.random.split(key, 3)
        observation, environment = self.task.reset(reset_key, config.environments)
        params = self.network.init(params_key, observation, self.atoms)
        if self.protection.active:
            params = self.protection.establish(params)
        replay = Replay.empty(config.replay_steps, *observation.shape, branch_count)
        diagnostics = dueling.Diagnostics.init(branch_count)
        learner = self.guard.init(params)
        state = State(learner, params, replay, observation, environment, diagnostics, key)
        return lax.fori_loop(0, config.warm_up_steps, lambda _, s: self._act(s, 1.0), state)

    @partial(jax.jit, static_argnums=0)
    def train_round(self, state):
        """Returns the new state and the round's mean loss."""
        config = self.config
        epsilon = optax.linear_schedule(1.0, config.epsilon, config.exploration_steps)

        def step(state, _):
            return self._learn(self._act(state, epsilon(state.learner.step)))

        state, losses = lax.scan(step, state, length=config.round_steps)
        streams = self.streams(state.learner.params, state.observation)
        return state._replace(diagnostics=state.diagnostics.update(*streams)), losses.mean()

    @partial(jax.jit, static_argnums=0)
    def evaluate(self, key, params, epsilon=0.0):
        def policy(key, observations):
            return dueling.epsilon_greedy(key, self.q_values(params, observations), epsilon)

        return self.task.returns(key, policy, self.config.evaluation_episodes)

    def _choose(self, key, params, observations, epsilon):
        if self.config.selector == "epsilon_greedy":
            return dueling.epsilon_greedy(key, self.q_values(params, observations), epsilon)
        streams = self.streams(params, observations)
        return dueling.select_actions(key, *streams, self.atoms, epsilon=epsilon).actions

    def _act(self, state, epsilon):
        key, action_key, step_key = jax.random.split(state.key, 3)
        actions = self._choose(action_key, state.learner.params, state.observation, epsilon)
        observation, environment, reward, terminated, truncated, reached = self.task.step(
            step_key, state.environment, actions
        )
        discount = jnp.where(terminated, 0, jnp.float32(self.config.discount))
        step = Transition(state.observation, actions, reward, discount, truncated, reached)
        return state._replace(
            replay=state.replay.add(step), observation=observation, environment=environment, key=key
        )

    def _learn(self, state):
        config, params = self.config, state.learner.params
        key, sample_key = jax.random.split(state.key)
        batch = state.replay.sample(sample_key, config.batch, config.n_steps)
        targets = dueling.double_q_target(
            self.streams(params, batch.reached),
            self.streams(state.target_params, batch.reached),
            self.atoms,
            batch.reward,
            batch.discount,
        )
        loss, grads = jax.value_and_grad(self._loss)(params, batch, targets)
        learner, _ = self.guard.update(state.learner, grads, loss)
        followed = optax.incremental_update(learner.params, state.target_params, config.target_rate)
        return state._replace(learner=learner, target_params=followed, key=key), loss

    def _loss(self, params, batch, targets):
        streams = self.streams(params, batch.observation)
        loss = dueling.categorical_loss(*streams, batch.actions, targets).mean
        if self.config.barrier_weight:
            shortfall = dueling.gap_barrier(dueling.expected_q(*streams, self.atoms))
            loss += self.config.barrier_weight * shortfall.mean()
        if self.protection.active:
            loss += self.config.protect_weight * self.protection.hinge(params)
        return loss
