"""DPO (Rafailov et al. 2023): a LoRA skill learns to prefer each answer to its own sample.

python -m tools.examples.dpo BASE.cmf OUT.cmf TRAIN GATE GENERAL GENERAL_GATE

The files are those of `own_skill`, and the skill is gated as there.
"""

import sys

import jax
import numpy as np
import optax

from cmfjax.model import token_log_probs
from cmfjax.skills import Draft
from cmfjax.training import guarded, shuffled_rows
from tools.examples import own_skill
from tools.examples.rollouts import Task

STEPS, PAIRS, BETA = 60, 8, 0.1
# DPO alone may lower both replies of a pair. This holds the chosen one up (Pang et al. 2024).
LIKELIHOOD_WEIGHT = 0.2
OPTIMIZER = guarded(optax.chain(optax.clip_by_global_norm(1), optax.adam(5e-4)))


def loss(params, draft, tokens, labels):
    """The chosen replies come first, and then as many rejected ones."""
    own, reference = (
        token_log_probs(model.config, model.weights, tokens, labels).sum(1).reshape(2, -1)
        for model in (draft.apply(params), draft.backbone)
    )
    chosen, rejected = own - reference
    return -(jax.nn.log_sigmoid(BETA * (chosen - rejected)) + LIKELIHOOD_WEIGHT * own[0]).mean()


@jax.jit
def step(draft, params, opt_state, *batch):
    value, grads = jax.value_and_grad(loss)(params, draft, *batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params, value=value)
    return optax.apply_updates(params, updates), opt_state, value


def train(path, examples):
    draft = Draft.of(path, examples, "lora", rank=8)
    task, params = Task(draft.backbone.frame, examples), draft.init()
    opt_state = jax.jit(OPTIMIZER.init)(params)
    for number in range(STEPS):
        rows = np.asarray(shuffled_rows(jax.random.key(0), number, len(examples), PAIRS))
        # A sample that is the answer itself gives its pair no gradient from the preference.
        sampled, _ = task.sample(draft.apply(params), rows, jax.random.key(number + 1))
        batch = task.batch([*rows, *rows], [task.answers[row] for row in rows] + sampled)
        params, opt_state, value = step(draft, params, opt_state, *batch)
        print(f"step {number}: loss {value:.3f}", file=sys.stderr)
    draft.append(own_skill.SKILL, params)


if __name__ == "__main__":
    own_skill.main(*sys.argv[1:], train=train)
