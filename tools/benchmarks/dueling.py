"""The double-Q categorical loss and its gradient, against the same composed from rlax, in one run.

    python -m tools.benchmarks.dueling

Both sides are jitted, take the three networks' streams as arguments, and must agree before they
are timed. rlax keeps the faster of two compositions.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import rlax

from cmfjax import dueling
from tools.support.timing import best_seconds, describe_machine

ATOMS = dueling.linear_atoms(-10, 10, 51)
SAMPLES_PER_TIMING = 8192


def ours(streams, online, target, actions, reward, discount, weights):
    targets = dueling.double_q_target(online, target, ATOMS, reward, discount)
    return dueling.categorical_loss(*streams, actions, targets, weights).mean


def centered(streams):
    return [streams.value[:, None] + x - x.mean(1, keepdims=True) for x in streams.advantages]


def selector(logits):
    return (jax.nn.softmax(logits) * ATOMS).sum(-1)


def rlax_by_branch(streams, online, target, actions, reward, discount, weights):
    learn = jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))
    branches = zip(centered(streams), actions.T, centered(online), centered(target), strict=True)
    losses = [
        learn(ATOMS, logits, action, reward, discount, ATOMS, valued, selector(picker))
        for logits, action, picker, valued in branches
    ]
    return (weights * sum(losses) / len(losses)).mean()


def rlax_stacked(streams, online, target, actions, reward, discount, weights):
    """Picks the actions first, so that all branches go through one projection."""

    def pick(branches, chosen):
        pairs = zip(branches, chosen, strict=True)
        return jnp.stack([x[jnp.arange(len(x)), action] for x, action in pairs], axis=1)

    best = [selector(logits).argmax(-1) for logits in centered(online)]
    learn = jax.vmap(rlax.categorical_td_learning, (None, 0, None, None, None, 0))
    learn = jax.vmap(learn, (None, 0, 0, 0, None, 0))
    taken, valued = pick(centered(streams), actions.T), pick(centered(target), best)
    return (weights * learn(ATOMS, taken, reward, discount, ATOMS, valued).mean(-1)).mean()


def random_batch(size, branches):
    rng = np.random.default_rng(0)

    def streams():
        advantages = tuple(rng.normal(size=(size, count, len(ATOMS))) for count in branches)
        return dueling.Streams(rng.normal(size=(size, len(ATOMS))), advantages)

    actions = rng.integers(branches, size=(size, len(branches)))
    reward, discount = rng.normal(size=size), 0.97 * (rng.random(size) > 0.05)
    batch = streams(), streams(), streams(), actions, reward, discount, rng.random(size)
    return jax.tree.map(jnp.asarray, batch)


def repeat(step, batch, calls):
    for _ in range(calls):
        jax.block_until_ready(step(*batch))


def compare(size, branches, rounds):
    batch, calls = random_batch(size, branches), max(1, SAMPLES_PER_TIMING // size)
    steps = {
        f.__name__: jax.jit(jax.value_and_grad(f)) for f in (ours, rlax_by_branch, rlax_stacked)
    }
    for step in steps.values():
        close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5 / size)
        jax.tree.map(close, step(*batch), steps["ours"](*batch))
    runs = {name: partial(repeat, step, batch, calls) for name, step in steps.items()}
    best = {name: 1000 * seconds / calls for name, seconds in best_seconds(runs, rounds).items()}
    mine = best.pop("ours")
    peer = min(best.values())
    listed = ", ".join(map(str, branches))
    return f"| {listed} | {size:,} | {mine:.2f} | {peer:.2f} | {peer / mine:.2f}x |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[256, 4096])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print(describe_machine(rlax), end="\n\n")
    print("| Actions by branch | Batch | cmfjax, ms | rlax, ms | Speed-up |")
    print("| --- | --- | --- | --- | --- |")
    for branches in [(4, 3, 3, 3), (4,)]:
        for size in args.batches:
            print(compare(size, branches, args.rounds), flush=True)


if __name__ == "__main__":
    main()
