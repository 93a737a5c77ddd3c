"""GRPO (Shao et al. 2024): a LoRA skill learns from rewards alone, and is then gated.

python -m tools.examples.grpo BASE.cmf OUT.cmf TRAIN GATE GENERAL GENERAL_GATE

The files are those of `own_skill`. A response only scores replies, and is never trained on.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cmfjax.model import token_log_probs
from cmfjax.skills import Draft
from cmfjax.training import guarded, shuffled_rows
from tools.examples import own_skill
from tools.examples.rollouts import Task, held_out_reward

STEPS, PROMPTS, GROUP, KL_WEIGHT, HELD_OUT = 60, 4, 8, 0.01, 32
OPTIMIZER = guarded(optax.chain(optax.clip_by_global_norm(1), optax.adam(3e-4)))


def log_probs(model, tokens, labels):
    return token_log_probs(model.config, model.weights, tokens, labels)


def loss(params, draft, tokens, labels, rewards):
    """One update for each sample, so the ratio to the sampling policy is 1 and needs no clip."""
    advantages = jax.nn.standardize(rewards.reshape(-1, GROUP), epsilon=1e-4).reshape(-1, 1)
    own = log_probs(draft.apply(params), tokens, labels)
    gap = log_probs(draft.backbone, tokens, labels) - own
    return (KL_WEIGHT * (jnp.expm1(gap) - gap) - advantages * own).mean(where=labels >= 0)


@jax.jit
def step(draft, params, opt_state, *batch):
    value, grads = jax.value_and_grad(loss)(params, draft, *batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params, value=value)
    return optax.apply_updates(params, updates), opt_state


def train(path, examples):
    draft, key = Draft.of(path, examples, "lora", rank=8), jax.random.key(0)
    frame = draft.backbone.frame
    watched, task = Task(frame, examples[:HELD_OUT]), Task(frame, examples[HELD_OUT:])
    params = draft.init()
    opt_state = jax.jit(OPTIMIZER.init)(params)
    print(f"held-out reward before: {held_out_reward(draft.apply(params), watched, key):.3f}")
    for number in range(STEPS):
        chosen = np.repeat(np.asarray(shuffled_rows(key, number, len(task.rows), PROMPTS)), GROUP)
        replies, rewards = task.sample(draft.apply(params), chosen, jax.random.key(number + 1))
        params, opt_state = step(draft, params, opt_state, *task.batch(chosen, replies), rewards)
        print(f"step {number}: reward {rewards.mean():.3f}", file=sys.stderr)
    print(f"held-out reward after: {held_out_reward(draft.apply(params), watched, key):.3f}")
    draft.append(own_skill.SKILL, params)


if __name__ == "__main__":
    own_skill.main(*sys.argv[1:], train=train)
