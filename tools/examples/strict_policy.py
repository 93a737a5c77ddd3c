"""xlog's edit, actor, critic and cost terms raise a language model's return, under its guard.

python -m tools.examples.strict_policy BASE.cmf EXAMPLES

Each round samples episodes, freezes them in a roster, and replays batches of it. A component is
one token of a reply. Of the language terms, only retention is trained.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cmfjax import model
from cmfjax.data import read_examples
from cmfjax.skills import Draft
from cmfjax.training import shuffled_rows, strict
from tools.examples.rollouts import Task, held_out_reward

ROUNDS, EPISODES, STEPS, BATCH, LAYERS, HELD_OUT, MOST_WEIGHT = 2, 384, 24, 16, 10, 32, 2
ANCHORS = ("Why is the sky blue?", "What is the capital of France?")
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adam(5e-4))


def read(draft, params, tokens, labels):
    """Each label's log-probability, and the critic's estimate of the return from there."""
    tuned = draft.apply(params["skill"])
    hidden = model.hidden_states(tuned.config, tuned.weights, tokens)
    estimate = jax.nn.standardize(jax.lax.stop_gradient(hidden)) @ params["critic"]
    return model.label_log_probs(tuned.config, tuned.weights, hidden, labels), estimate / 10


def objective(params, sampler, draft, ports, returns):
    """`sampler` made the episodes. The batch ends with the two anchors."""
    half = ports.kinds.shape[1] // 2
    tokens, labels = ports.token_ids[:, :half], ports.retention_labels[:, :half]
    (own, estimates), chosen = read(draft, params, tokens, labels), labels >= 0
    ratio = jnp.exp((own - read(draft, sampler, tokens, labels)[0]).sum(1))
    # The cost term has no baseline of its own, and with none it would push every episode down.
    lengths = chosen.sum(1, dtype=jnp.float32)
    policy = strict.Policy(
        log_probabilities=own,
        baselines=estimates,
        free=chosen,
        edits=chosen & (returns == 1)[:, None],
        returns=returns,
        costs=lengths - lengths[:-2].mean(),
        importance=jnp.minimum(ratio, MOST_WEIGHT),
    )
    total, terms = strict.objective_loss(ports, None, policy)
    return total - own[-2:].mean(1, where=chosen[-2:]).sum(), terms


def guard_of(draft, roster):
    def logits(params, *view):
        tuned = draft.apply(params["skill"])
        return model.forward(tuned.config, tuned.weights, *view)

    return strict.StrictGuard(OPTIMIZER, logits, roster, model_work=10**12)


@jax.jit
def step(draft, roster, state, sampler, returns, number):
    episodes = len(roster) - len(ANCHORS)
    rows = shuffled_rows(jax.random.key(0), number, episodes, BATCH)
    rows = jnp.append(rows, jnp.arange(episodes, len(roster)))
    ports = strict.select(roster, state.coordinates, rows=rows)
    differentiate = jax.value_and_grad(objective, has_aux=True)
    (loss, terms), grads = differentiate(state.params, sampler, draft, ports, returns[rows])
    return *guard_of(draft, roster).update(state, grads, loss, ports), terms


def train_round(draft, task, anchors, params, number):
    chosen = np.random.default_rng(number).integers(len(task.rows), size=EPISODES)
    replies, returns = task.sample(draft.apply(params["skill"]), chosen, jax.random.key(number + 1))
    pairs = zip(chosen, replies, returns, strict=True)
    episodes = {(tuple(task.prompts[row]), tuple(reply)): found for row, reply, found in pairs}
    roster = strict.build_roster(episodes, anchors, retention=-0.35, drift=30)
    returns = jnp.float32([*episodes.values(), *[0] * len(anchors)])
    state = guard_of(draft, roster).init(params)
    for index in range(STEPS):
        state, verdict, terms = step(draft, roster, state, params, returns, index)
        shown = (f"{n} {getattr(terms, n):.3f}" for n in ("edit", "actor", "critic", "cost"))
        print(*shown, "refused" if verdict.reason else "", sep="  ", file=sys.stderr)
    return state.params


def main(path, file):
    examples = read_examples(file)
    draft = Draft.of(path, examples, "lora", rank=8, layers=LAYERS)
    frame, key = draft.backbone.frame, jax.random.key(0)
    watched, task = Task(frame, examples[:HELD_OUT]), Task(frame, examples[HELD_OUT:])
    prompts = [*map(frame.encode_prompt, ANCHORS)]
    anchors = [*zip(prompts, model.generate(draft.backbone, prompts, 8), strict=True)]
    params = {"skill": draft.init(), "critic": jnp.zeros(draft.backbone.config.hidden)}
    found = [held_out_reward(draft.backbone, watched, key)]
    for number in range(ROUNDS):
        params = train_round(draft, task, anchors, params, number)
        found.append(held_out_reward(draft.apply(params["skill"]), watched, key))
    print("held-out return, by round:", *(f"{value:.3f}" for value in found))
    return found


if __name__ == "__main__":
    main(*sys.argv[1:])
