"""A ring of recent steps on the device, from which n-step transitions are drawn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cmfjax import dueling


class Transition(NamedTuple):
    observation: jax.Array
    actions: jax.Array
    reward: jax.Array
    discount: jax.Array
    truncated: jax.Array
    reached: jax.Array


class Replay(NamedTuple):
    steps: Transition
    """Each field is `[capacity, environments, ...]`."""
    written: jax.Array

    @classmethod
    def empty(cls, capacity, environments, observation_size, branch_count):
        def zeros(*shape, dtype=jnp.float32):
            return jnp.zeros((capacity, environments, *shape), dtype)

        steps = Transition(
            observation=zeros(observation_size),
            actions=zeros(branch_count, dtype=jnp.int32),
            reward=zeros(),
            discount=zeros(),
            truncated=zeros(dtype=bool),
            reached=zeros(observation_size),
        )
        return cls(steps, jnp.int32(0))

    def add(self, step):
        slot = self.written % len(self.steps.reward)
        steps = jax.tree.map(lambda ring, x: ring.at[slot].set(x), self.steps, step)
        return Replay(steps, self.written + 1)

    def sample(self, key, batch, n_steps):
        """Windows never cross from the newest step to the oldest, or into another episode."""
        steps = self.steps
        capacity, environments = steps.reward.shape
        oldest = jnp.maximum(self.written - capacity, 0)
        choices = (self.written - oldest - n_steps + 1) * environments
        offset, lane = jnp.divmod(jax.random.randint(key, (batch,), 0, choices), environments)
        start = oldest + offset
        window = (start[:, None] + jnp.arange(n_steps)[None]) % capacity, lane[:, None]
        folded = dueling.n_step_return(
            steps.reward[window], steps.discount[window], steps.truncated[window]
        )
        first, last = (start % capacity, lane), ((start + folded.last) % capacity, lane)
        return Transition(
            steps.observation[first],
            steps.actions[first],
            folded.reward,
            folded.discount,
            steps.truncated[last],
            steps.reached[last],
        )
