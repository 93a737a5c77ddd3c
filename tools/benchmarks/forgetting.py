"""What the guard buys on a real model: forgetting, then poisoned batches. Takes some minutes.

python -m tools.benchmarks.forgetting smollm2.cmf --plot guard.png
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from cmfjax.data import read_examples
from cmfjax.data.builtin import BICYCLE, general_splits
from cmfjax.model import generate, load
from cmfjax.model.nn.forward import readout
from cmfjax.model.packing import Example, window_for
from cmfjax.skills.activations import freeze, top_layers
from cmfjax.skills.ffn.record import initial_params, overlay
from cmfjax.skills.tuning.forms import FfnForm
from cmfjax.skills.tuning.step import make_anchors, rows_at
from cmfjax.teach.examples import ordinary_prompts
from cmfjax.training import Bounds, Guard
from cmfjax.training.losses import labelled_mean, token_nll

LAYERS, BATCH, HELD_OUT, ANCHORS, REPLY_TOKENS, STEPS = 2, 8, 48, 12, 16, 60
# One batch in twenty. The last is the only kind that `apply_if_finite` can see.
POISON = {9: "junk", 29: "junk", 49: "nan"}
JUNK_WEIGHT = 100.0
COLOURS = {
    "guarded": "#2b6cb0",
    "unguarded": "#c53030",
    "apply_if_finite": "#dd8a1c",
    "apply_if_finite, clipped": "#2f855a",
}


def freeze_data(backbone):
    """The frozen layers' output on four sets, computed once for all runs."""
    frame, first = backbone.frame, backbone.config.layers - LAYERS
    rows = read_examples(BICYCLE)
    task = [
        Example(frame.encode_prompt(rows[i].prompt), frame.encode_reply(rows[i].response))
        for i in np.random.default_rng(0).permutation(len(rows))
    ]
    prompts = ordinary_prompts(backbone, general_splits()["calibration"], 2 * ANCHORS, REPLY_TOKENS)
    general = list(map(Example, prompts, generate(backbone, prompts, REPLY_TOKENS)))
    sets = {
        "train": task[HELD_OUT:],
        "held_out": task[:HELD_OUT],
        "anchors": general[:ANCHORS],
        "unseen": general[ANCHORS:],
    }
    data = {name: freeze(backbone, s, window_for(s), first) for name, s in sets.items()}
    return data, max(round(BATCH * len(data["train"]) / len(sets["train"])), 1)


@partial(jax.jit, static_argnames="config")
def loss_on(params, config, weights, rows):
    hidden = top_layers(config, min(params), overlay(weights, params), rows.inputs)
    logits = readout(config, weights, rows.at_labels(hidden))
    return labelled_mean(token_nll(logits, rows.labels), rows.labels)


@partial(jax.jit, static_argnames="config")
def gradients(params, config, weights, rows, weight):
    return jax.value_and_grad(lambda p: weight * loss_on(p, config, weights, rows))(params)


@jax.jit
def agreement(anchors, params):
    return (anchors.readout(anchors.features(params)).argmax(-1) == anchors.labels).mean()


@partial(jax.jit, static_argnames="optimizer", donate_argnames="state")
def plain_update(optimizer, state, grads):
    updates, opt_state = optimizer.update(grads, state[1], state[0])
    return optax.apply_updates(state[0], updates), opt_state


guarded_update = jax.jit(Guard.update, donate_argnames="state")


@dataclass
class Run:
    losses: list
    """On each step's batch as it was before any poison."""
    agreements: dict
    refused: list
    final: dict


class Experiment:
    def __init__(self, backbone, data, batch_rows):
        self.config, self.weights = backbone.config, backbone.weights
        self.data, self.batch_rows = data, batch_rows
        self.anchors, self.unseen = (
            make_anchors(self.config, FfnForm(), self.weights, data[name])
            for name in ("anchors", "unseen")
        )
        depth = self.config.layers
        self.start = initial_params(self.config, self.weights, range(depth - LAYERS, depth))

    def batch(self, params, step, poison):
        """The clean batch's loss, and the loss and gradients that the optimiser is given."""
        train = self.data["train"]
        rows = train.take(rows_at(jax.random.key(0), step, len(train), self.batch_rows))
        given, weight = rows, 1.0
        if poison.get(step) == "junk":
            junk = np.random.default_rng(step).integers(self.config.vocab)
            given = replace(rows, labels=jnp.where(rows.labels >= 0, junk, rows.labels))
            weight = JUNK_WEIGHT
        elif poison.get(step) == "nan":
            hidden = rows.inputs.hidden.at[0, 0, 0].set(jnp.nan)
            given = replace(rows, inputs=replace(rows.inputs, hidden=hidden))
        loss, grads = gradients(params, self.config, self.weights, given, weight)
        clean = loss_on(params, self.config, self.weights, rows) if step in poison else loss
        return float(clean), loss, grads

    def score(self, params):
        held_out = self.data["held_out"]
        return {
            "Held-out loss": float(loss_on(params, self.config, self.weights, held_out)),
            "Agreement, anchors": float(agreement(self.anchors, params)),
            "Agreement, other prompts": float(agreement(self.unseen, params)),
        }

    def plain(self, optimizer, poison):
        state, losses = (jax.tree.map(jnp.copy, self.start), optimizer.init(self.start)), []
        for step in range(STEPS):
            clean, _, grads = self.batch(state[0], step, poison)
            state = plain_update(optimizer, state, grads)
            losses.append(clean)
        return Run(losses, {}, [], self.score(state[0]))

    def guarded(self, guard, poison):
        state = jax.jit(Guard.init)(guard, self.start)
        start = float(state.start_correct.mean())
        losses, agreements, refused = [], {0: start}, []
        for step in range(STEPS):
            if state.halted:
                break
            clean, loss, grads = self.batch(state.params, step, poison)
            state, report = guarded_update(guard, state, grads, loss, step == STEPS - 1)
            losses.append(clean)
            if report.verdict.reason and not guard.observe:
                refused.append(step + 1)
                agreements[step + 1] = agreements[max(agreements)]
            elif report.checked:
                agreements[step + 1] = start + float(report.verdict.retention)
        print(f"Refused at {refused}. Last: {guard.explain(state)}", flush=True)
        return Run(losses, agreements, refused, self.score(state.accepted.params))


def adam(rate):
    return optax.adam(optax.warmup_cosine_decay_schedule(rate / 6, rate, 6, STEPS, rate / 50))


def forgetting(experiment):
    guard = Guard(adam(2e-3), experiment.anchors, Bounds(), check_every=2)
    return {
        # A guard that only observes changes nothing, and measures the same curve.
        "unguarded": experiment.guarded(replace(guard, observe=True), {}),
        "guarded": experiment.guarded(guard, {}),
    }


def poisoning(experiment):
    optimizer = adam(3e-4)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optimizer)
    # No run here has a retention loss, so forgetting is left out of the comparison.
    guard = Guard(optimizer, experiment.anchors, Bounds(retention=-1, spike=10), check_every=4)
    return {
        "unguarded": experiment.plain(optimizer, POISON),
        "apply_if_finite": experiment.plain(optax.apply_if_finite(optimizer, 5), POISON),
        "apply_if_finite, clipped": experiment.plain(optax.apply_if_finite(clipped, 5), POISON),
        "guarded": experiment.guarded(guard, POISON),
    }


def plot(forgot, poisoned, path):
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, run in forgot.items():
        left.plot(*zip(*run.agreements.items(), strict=True), color=COLOURS[name], label=name)
    run = forgot["guarded"]
    left.plot(run.refused, [run.agreements[s] for s in run.refused], "kx", label="refused")
    left.axhline(run.agreements[0] + Bounds().retention, color="grey", ls="--", label="bound")
    left.set(title="No retention loss", xlabel="step", ylabel="agreement with the backbone")
    for name, run in poisoned.items():
        style = "--" if name.startswith("apply_if_finite") else "-"
        right.plot(range(1, len(run.losses) + 1), run.losses, style, c=COLOURS[name], label=name)
    for step, kind in POISON.items():
        right.axvline(step + 1, color="grey", linewidth=0.5)
        right.annotate(f" {kind}", (step + 1, 0.94), xycoords=("data", "axes fraction"))
    right.set(title="One poisoned batch in twenty", xlabel="step", ylabel="loss on clean labels")
    right.set_yscale("log")
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    left.legend(frameon=False, loc=(0.68, 0.25))
    right.legend(loc="lower left", edgecolor="none", framealpha=1, fontsize=8)
    figure.savefig(path, dpi=110)


def print_table(title, runs):
    columns = list(runs["guarded"].final)
    print(f"\n| {title} | Steps | Refusals | {' | '.join(columns)} |")
    print("| --- " * (len(columns) + 3) + "|")
    for name, run in runs.items():
        values = " | ".join(f"{value:.3f}" for value in run.final.values())
        print(f"| {name} | {len(run.losses)} | {len(run.refused)} | {values} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .cmf file")
    parser.add_argument("--plot", default="guard.png")
    args = parser.parse_args()
    backbone = load(args.model, frame="classic")
    experiment = Experiment(backbone, *freeze_data(backbone))
    print(f"Before training: {experiment.score(experiment.start)}")
    print_table("No retention loss", forgot := forgetting(experiment))
    print_table("Poisoned batches", poisoned := poisoning(experiment))
    plot(forgot, poisoned, args.plot)


if __name__ == "__main__":
    main()
