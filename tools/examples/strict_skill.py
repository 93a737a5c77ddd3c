"""Teach a real skill through view selection and the strict guard, in one `lax.scan`, and gate it.

    python tools/examples/strict_skill.py CONFIG.toml

The file is one for `cmfjax teach`, whose `model` is a `.cmf` file. A low-rank adapter on the top
layers learns the roster's answers. One step is planted with a rate far too high, and is refused.
`teach` then fits the router and runs the gates, as it does for any adapter.
"""

import json
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from optax.tree_utils import tree_get, tree_set
from safetensors.numpy import save_file

from cmfjax.data import read_examples
from cmfjax.model import generate, load
from cmfjax.model.linear.dense import Dense
from cmfjax.model.linear.low_rank import LowRank
from cmfjax.model.nn.forward import embed, readout, run_layers
from cmfjax.teach import TeachConfig, teach
from cmfjax.training import strict

FRAME = "cmf-im-v1"  # the shortest, as it has no system prompt
ANCHOR_PROMPTS = ("Why is the sky blue?", "What is the capital of France?")
ADAPTED = {
    "attention": ("self_attn", {"q": "q", "k": "k", "v": "v", "out": "o"}),
    "ffn": ("mlp", {"gate": "gate", "up": "up", "down": "down"}),
}


@dataclass(frozen=True)
class Recipe:
    examples: int = 1280
    longest: int = 40
    """In tokens. Every view is as wide as the longest, so longer examples are left out."""
    layers: int = 6
    rank: int = 32
    scale: float = 4.0
    steps: int = 100
    batch_size: int = 18
    rate: float = 2e-3
    retention: float = -0.25
    drift: float = 25.0
    planted_step: int = 50


def make_roster(model, rows, recipe):
    frame = model.frame
    pairs = [(frame.encode_prompt(row.request), frame.encode_reply(row.response)) for row in rows]
    pairs = [pairs[i] for i in np.random.default_rng(0).permutation(len(pairs))]
    fitting = [pair for pair in pairs if sum(map(len, pair)) <= recipe.longest]
    prompts = [frame.encode_prompt(text) for text in ANCHOR_PROMPTS]
    anchors = zip(prompts, generate(model, prompts, 10), strict=True)
    return strict.build_roster(
        fitting[: recipe.examples], anchors, retention=recipe.retention, drift=recipe.drift
    )


def run_frozen_layers(model, roster, first):
    """Once for all steps: over every row's text, and over the whole of the two anchors' views."""

    def lower(_, tokens, positions, mask=None):
        hidden = embed(model.config, model.weights, tokens)
        return run_layers(
            model.config, model.weights, hidden, positions, mask, layers=range(first)
        ).hidden

    tokens, half = np.asarray(roster.columns.token_ids), roster.domain.window // 2
    lengths = (np.asarray(roster.columns.kinds) != 0).sum(1) // 2
    texts = np.zeros((len(roster), half, model.config.hidden), np.float32)
    order = np.argsort(lengths)
    for rows in np.resize(order, (-(-len(order) // 16), 16)):
        width = min(lengths[rows].max() + -lengths[rows].max() % 4, half)
        positions = np.tile(np.arange(width), (len(rows), 1))
        texts[rows, :width] = lower(None, tokens[rows, :width], positions)
    anchors = jax.tree.map(lambda column: column[-2:], roster.columns)
    return jnp.asarray(texts), strict.view_logits(lower, None, anchors)


def new_adapter(model, recipe):
    """`{layer: {part: {projection: (A, B)}}}`. B is zero, so training starts at the backbone."""
    rng = np.random.default_rng(0)

    def factors(linear):
        outputs, inputs = linear.matrix.shape
        a = rng.normal(0, inputs**-0.5, (inputs, recipe.rank)).astype(np.float32)
        return a, np.zeros((recipe.rank, outputs), np.float32)

    return {
        index: {
            part: {name: factors(getattr(getattr(layer, part), name)) for name in names}
            for part, (_, names) in ADAPTED.items()
        }
        for index, layer in list(enumerate(model.weights.layers))[-recipe.layers :]
    }


def adapted(weights, adapter, scale):
    def over(part, factors):
        loras = {
            n: LowRank(getattr(part, n), Dense(a), Dense(b), scale) for n, (a, b) in factors.items()
        }
        return replace(part, **loras)

    layers = [
        replace(layer, **{p: over(getattr(layer, p), f) for p, f in adapter.get(i, {}).items()})
        for i, layer in enumerate(weights.layers)
    ]
    return replace(weights, layers=tuple(layers))


def adam_at_given_rate():
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))

    def update(grads, state, params, *, rate, afresh):
        momentum = jax.tree.map(lambda m: jnp.where(afresh, 0, m), tree_get(state, "mu"))
        updates, state = adam.update(grads, tree_set(state, mu=momentum), params)
        return jax.tree.map(lambda change: -rate * change, updates), state

    return optax.GradientTransformationExtraArgs(adam.init, update)


@partial(jax.jit, static_argnames=("config", "recipe", "longest_answer"))
def train(config, recipe, longest_answer, weights, roster, texts, anchors, adapter):
    """The last accepted adapter, and every step's loss, verdict and selection."""

    def upper(adapter, hidden, positions, mask=None, keep=None):
        taught, layers = adapted(weights, adapter, recipe.scale), range(min(adapter), config.layers)
        output = run_layers(config, taught, hidden, positions, mask, layers=layers, keep=keep)
        return readout(config, taught, output.hidden)

    def canary_logits(adapter, tokens, positions, mask):
        which = (tokens[:, None] == roster.columns.token_ids[None, -2:]).all(-1).argmax(-1)
        return upper(adapter, anchors[which], positions, mask)

    def answer_loss(adapter, ports, rows, mending):
        """The objective's execution term over a batch, and its two retention terms."""
        half = texts.shape[1]
        labels = ports.retention_labels[rows, :half]
        slots = jnp.argsort(labels < 0, axis=1)[:, :longest_answer]
        labels = jnp.take_along_axis(labels, slots, 1)
        keep = (slots + half * jnp.arange(len(rows))[:, None]).reshape(-1)
        logits = upper(adapter, texts[rows], ports.logical_positions[rows, :half], keep=keep)
        nll = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0).reshape(-1))
        nll = nll.reshape(labels.shape)
        by_row, goals = nll.mean(1, where=labels >= 0), nll[-1, :3].mean()
        task = by_row[:-2].mean()
        return jnp.where(mending, goals, task + by_row[-2:].sum()), task

    guard = strict.StrictGuard(adam_at_given_rate(), canary_logits, roster, model_work=10**12)
    episodes = len(roster) - 2

    # A refusal rolls the momentum back too, and it would push over the same edge for ever. So
    # the step after one drops the momentum, and only strengthens the goals.
    def step(carry, rate):
        state, mending = carry
        ports = strict.select(roster, state.coordinates)
        first = state.coordinates[0, 0].astype(jnp.int32) * recipe.batch_size
        batch = (first + jnp.arange(recipe.batch_size)) % episodes
        rows = jnp.concatenate([batch, episodes + jnp.arange(2)])
        differentiate = jax.value_and_grad(answer_loss, has_aux=True)
        (total, loss), grads = differentiate(state.params, ports, rows, mending)
        state, verdict = guard.update(state, grads, total, ports, rate=rate, afresh=mending)
        # A refusal leaves the cursor where it was, so the refused batch is skipped here.
        refused = verdict.reason != 0
        state = replace(state, coordinates=strict.advance(state.coordinates, refused))
        return (state, refused), (loss, verdict, ports.selection)

    schedule = optax.warmup_cosine_decay_schedule(
        recipe.rate / 10, recipe.rate, recipe.steps // 10, recipe.steps, recipe.rate / 50
    )
    rates = schedule(jnp.arange(recipe.steps)).at[recipe.planted_step].multiply(1000)
    (state, _), log = lax.scan(step, (guard.init(adapter), False), rates)
    return state.params, log


def save_for_peft(folder, adapter, recipe):
    tensors = {
        f"model.layers.{index}.{module}.{names[name]}_proj.lora_{side}.weight": matrix.T.copy()
        for index, layer in jax.device_get(adapter).items()
        for part, (module, names) in ADAPTED.items()
        for name, factors in layer[part].items()
        for side, matrix in zip("AB", factors, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": recipe.rank, "lora_alpha": recipe.rank * recipe.scale}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def learn(config, recipe):
    model = load(config.model, frame=FRAME)
    roster = make_roster(model, read_examples(config.examples), recipe)
    print(f"roster {roster.identity.hex()[:16]}: {len(roster)} views of {roster.domain.window}")
    frozen = run_frozen_layers(model, roster, model.config.layers - recipe.layers)
    longest_answer = int((roster.columns.retention_labels >= 0).sum(1).max())
    start = new_adapter(model, recipe)
    adapter, log = train(
        model.config, recipe, longest_answer, model.weights, roster, *frozen, start
    )
    log, refusals = jax.device_get(log), {}
    for index in range(recipe.steps):
        loss, verdict, selection = jax.tree.map(lambda x, at=index: x[at], log)
        if (refusal := strict.refusal_of(roster, verdict, selection)).reason:
            refusals[index] = refusal
            print(
                f"step {index} refused: {refusal.reason.name}, {refusal.measurement:.3g} in canary "
                f"{refusal.canary.name} {refusal.identity.hex()[:16]}, "
                f"at view {refusal.selection_identity.hex()[:16]}"
            )
        elif index % 10 == 9:
            print(f"step {index}: loss {loss:.3f}, drift {verdict.drift:.2f}")
    return adapter, refusals


def gate(config, recipe, adapter):
    with tempfile.TemporaryDirectory() as folder:
        save_for_peft(Path(folder), adapter, recipe)
        report = teach(replace(config, adapter=Path(folder), frame=FRAME))
    for verdict in report["verdicts"]:
        print("pass" if verdict["pass"] else "FAIL", verdict["gate"], verdict["evidence"], sep="  ")
    return report


if __name__ == "__main__":
    settings = TeachConfig.load(sys.argv[1], {})
    taught = gate(settings, Recipe(), learn(settings, Recipe())[0])
    sys.exit(taught["status"] != "active")
