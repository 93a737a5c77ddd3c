"""What the guard costs: step time at `teach`'s defaults, and the canaries' working memory.

python -m tools.benchmarks.guard smollm2.cmf

With no model, it compares `guarded` and `optax.apply_if_finite` with the bare step, and times
`shuffled_rows`.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from cmfjax.cli.allocator import keep_freed_memory
from cmfjax.data import read_examples, read_prompts
from cmfjax.data.builtin import BICYCLE, general_splits
from cmfjax.data.rows import shuffled
from cmfjax.model import load
from cmfjax.model.packing import Example
from cmfjax.routing.fitting.fit import last_fifth
from cmfjax.skills.ffn.record import initial_params
from cmfjax.skills.tuning.step import lesson_losses, train_step
from cmfjax.skills.tuning.training import Recipe, prepare
from cmfjax.teach.examples import ordinary_prompts, task_examples
from cmfjax.teach.methods.ffn import TO_CHOOSE
from cmfjax.teach.settings import RunSettings
from cmfjax.training import Anchors, Bounds, Guard, ModelAnchors, guarded, shuffled_rows
from tools.support.timing import describe_machine, seconds_by_round


def default_lesson(backbone, args):
    """An FFN skill's shapes. Replies are filler of full length, which costs the most."""
    rows = shuffled(read_examples(args.examples))[: 4 * TO_CHOOSE.batch_size]
    task = task_examples(rows, backbone.frame)
    count, length = TO_CHOOSE.anchors + 2 * TO_CHOOSE.retention_batch_size, RunSettings.reply_tokens
    ordinary = read_prompts(args.general) if args.general else general_splits()["calibration"]
    prompts = ordinary_prompts(backbone, ordinary, count, length)
    general = [Example(prompt, (prompt * length)[:length]) for prompt in prompts]
    recipe = Recipe(
        layers=last_fifth(backbone.config.layers),
        steps=400,
        learning_rate=TO_CHOOSE.learning_rate,
        batch_size=TO_CHOOSE.batch_size,
        retention_batch_size=TO_CHOOSE.retention_batch_size,
        retention_weight=3.0,
        bounds=Bounds(),
        check_every=args.check_every,
        seed=0,
    )
    retained, anchors = general[TO_CHOOSE.anchors :], general[: TO_CHOOSE.anchors]
    params = initial_params(backbone.config, backbone.weights, recipe.layers)
    return *prepare(backbone, task, retained, anchors, recipe), params


@partial(jax.jit, static_argnames="optimizer", donate_argnames="state")
def unguarded_step(lesson, optimizer, state):
    params, opt_state, step = state
    grads, _ = jax.grad(lesson_losses, has_aux=True)(params, lesson, step)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, step + 1


def time_steps(backbone, args):
    lesson, guard, params = default_lesson(backbone, args)
    states = {
        "guarded": jax.jit(Guard.init)(guard, params),
        "unguarded": (params, guard.optimizer.init(params), jnp.int32(0)),
    }
    steps = {
        "guarded": lambda state: train_step(lesson, guard, state)[0],
        "unguarded": partial(unguarded_step, lesson, guard.optimizer),
    }

    def one_check_period(name):
        for _ in range(guard.check_every):
            states[name] = steps[name](states[name])
        return states[name]

    runs = {name: partial(one_check_period, name) for name in steps}
    rounds = seconds_by_round(runs, 1 + args.rounds).values()
    if states["guarded"].halted:
        raise SystemExit("the guard halted and skipped its checks, so the timing is void")
    with_guard, unguarded = (np.array(times[1:]) / guard.check_every for times in rounds)
    # Within each round, since the two best times may come from spells of different speed.
    low, ratio, high = np.percentile(with_guard / unguarded, [25, 50, 75])
    print(
        "| Guarded step, seconds | Unguarded | Ratio | Its quartiles |\n| --- | --- | --- | --- |"
    )
    seconds = f"{np.median(with_guard):.2f} | {np.median(unguarded):.2f}"
    print(f"| {seconds} | {ratio:.2f}x | {low:.2f} to {high:.2f} |")


def mlp_loss(params, x):
    for weight in params:
        x = jnp.tanh(x @ weight)
    return jnp.square(x - 1).mean()


def compare_with_the_bare_step(rounds, width=512, depth=6):
    """Adam on an MLP. A batch of 0 is the optimiser alone, on gradients that are given."""
    print("| Batch | Bare step, ms | `guarded` | `optax.apply_if_finite` |")
    print("| --- | --- | --- | --- |")
    rng, adam = np.random.default_rng(0), optax.adam(1e-5)
    start = [rng.normal(0, width**-0.5, (width, width)).astype(np.float32) for _ in range(depth)]
    optimizers = {"bare": adam, "ours": guarded(adam), "theirs": optax.apply_if_finite(adam, 5)}

    @partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(name, carry, data):
        grads = data if isinstance(data, list) else jax.grad(mlp_loss)(carry[0], data)
        updates, state = optimizers[name].update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def four_steps(carries, name, data):
        for _ in range(4):
            carries[name] = step(name, carries[name], data)
        return carries[name]

    for batch in (4096, 1024, 256, 32, 0):
        data = jax.device_put(rng.normal(size=(batch, width)).astype("f4") if batch else start)
        carries = {n: ([*map(jnp.array, start)], tx.init(start)) for n, tx in optimizers.items()}
        runs = {name: partial(four_steps, carries, name, data) for name in optimizers}
        bare, *others = (250 * np.array(t[1:]) for t in seconds_by_round(runs, 1 + rounds).values())
        if optimizers["ours"].metrics(carries["ours"])["guard/refusals"]:
            raise SystemExit("the guard refused a step, so the timing is void")
        ratios = " | ".join(f"{np.median(times / bare):.2f}x" for times in others)
        print(f"| {batch or 'None'} | {np.median(bare):.1f} | {ratios} |")


def time_selection(rounds):
    draw, key = jax.jit(shuffled_rows, static_argnums=(2, 3)), jax.random.key(0)
    runs = {rows: partial(draw, key, 7, rows, 32) for rows in (10**4, 10**6)}
    few, many = (1e6 * np.median(times[1:]) for times in seconds_by_round(runs, rounds).values())
    print(f"\n32 rows of ten thousand take {few:.0f} microseconds, and of a million {many:.0f}.")


def working_megabytes(make_anchors, positions, hidden, vocabulary):
    """The temporary memory that XLA reserves for one guarded update."""

    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    labels, params = jax.ShapeDtypeStruct((positions,), jnp.int32), floats(hidden, hidden)
    anchors = make_anchors(floats(positions, hidden), floats(hidden, vocabulary), labels)
    guard = Guard(optax.sgd(0.1), anchors)
    state = jax.eval_shape(Guard.init, guard, params)
    update = jax.jit(Guard.update, donate_argnames="state").lower(guard, state, params, floats())
    return update.compile().memory_analysis().temp_size_in_bytes / 1e6


def split_anchors(inputs, head, labels):
    return Anchors(Partial(jnp.matmul, inputs), Partial(lambda w, x: x @ w, head), labels)


def whole_anchors(inputs, head, labels):
    return ModelAnchors(Partial(lambda w, params, x: x @ params @ w, head), inputs, labels)


def measure_memory(config):
    print("\n| Anchor positions | Both models' logits, MB | `Anchors`, MB | `ModelAnchors`, MB |")
    print("| --- | --- | --- | --- |")
    for positions in (512, 4096, 32768):
        split, whole = (
            working_megabytes(make, positions, config.hidden, config.vocab)
            for make in (split_anchors, whole_anchors)
        )
        print(
            f"| {positions} | {8e-6 * positions * config.vocab:.0f} | {split:.0f} | {whole:.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a .cmf file")
    parser.add_argument("--examples", default=BICYCLE)
    parser.add_argument("--general", help="by default, the built-in prompts")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--check-every", type=int, default=TO_CHOOSE.check_every)
    args = parser.parse_args()
    keep_freed_memory()  # as `teach` does, for both sides
    print(describe_machine(optax) + "\n")
    if args.model is None:
        compare_with_the_bare_step(args.rounds)
        time_selection(20 * args.rounds)
        return
    backbone = load(args.model, frame="classic")
    time_steps(backbone, args)
    measure_memory(backbone.config)


if __name__ == "__main__":
    main()
