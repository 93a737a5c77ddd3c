"""A gymnax environment, batched, with its actions as branches."""

import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jax import lax

from cmfjax.errors import InputError


class Task:
    def __init__(self, name, levels):
        if name not in gymnax.registered_envs:
            known = ", ".join(gymnax.registered_envs)
            raise InputError(f"gymnax has no environment {name!r}; it has {known}")
        self.env, self.params = gymnax.make(name)
        self.space = self.env.action_space(self.params)
        if isinstance(self.space, spaces.Discrete):
            self.branches = (int(self.space.n),)
        elif isinstance(self.space, spaces.Box) and len(self.space.shape) == 1:
            self.branches = (levels,) * self.space.shape[0]
        else:
            raise InputError(f"the actions of {name} are neither discrete nor a vector")
        self.observation_size = jax.eval_shape(lambda: self.reset(jax.random.key(0), 1))[0].size

    def reset(self, key, count):
        keys = jax.random.split(key, count)
        observation, state = jax.vmap(self.env.reset, (0, None))(keys, self.params)
        # Dropping weak types keeps a restored state, or a second round, from compiling again.
        return _flat(observation), jax.tree.map(lambda x: x.astype(x.dtype), state)

    def step(self, key, state, actions):
        """Finished episodes restart. `reached` is the observation from before the restart."""
        keys = jax.random.split(key, len(actions))
        observation, state, reward, terminated, truncated, info = jax.vmap(self._step_one)(
            keys, state, actions
        )
        reached = _flat(info["final_observation"])
        return _flat(observation), state, reward.astype(jnp.float32), terminated, truncated, reached

    def returns(self, key, policy, episodes):
        """The undiscounted return of each of `episodes` under `policy(key, observations)`."""
        reset_key, step_key = jax.random.split(key)

        def unfinished(carry):
            time, *_, alive = carry
            return alive.any() & (time < self.params.max_steps_in_episode)

        def advance(carry):
            time, observation, state, total, alive = carry
            policy_key, env_key = jax.random.split(jax.random.fold_in(step_key, time))
            observation, state, reward, terminated, truncated, _ = self.step(
                env_key, state, policy(policy_key, observation)
            )
            total += jnp.where(alive, reward, 0)
            return time + 1, observation, state, total, alive & ~terminated & ~truncated

        start = (0, *self.reset(reset_key, episodes), jnp.zeros(episodes), jnp.ones(episodes, bool))
        return lax.while_loop(unfinished, advance, start)[3]

    def _step_one(self, key, state, action):
        if isinstance(self.space, spaces.Discrete):
            return self.env.step(key, state, action[0], self.params)
        share = action / (self.branches[0] - 1)
        control = self.space.low + share * (self.space.high - self.space.low)
        return self.env.step(key, state, control, self.params)


def _flat(observations):
    return observations.reshape(len(observations), -1).astype(jnp.float32)
