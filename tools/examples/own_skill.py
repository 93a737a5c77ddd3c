"""From a plain optax loop to an active skill. BASE is left as it is.

python tools/examples/own_skill.py BASE.cmf OUT.cmf TRAIN GATE GENERAL GENERAL_GATE

TRAIN and GATE hold examples, and the last two files hold prompts that the skill must leave alone.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

from cmfjax import gates
from cmfjax.data import read_examples, read_prompts
from cmfjax.model import token_log_probs
from cmfjax.routing import Lanes, fit_router
from cmfjax.skills import Draft
from cmfjax.training import guarded

SKILL, STEPS, BATCH = "mine", 60, 8
OPTIMIZER = guarded(optax.adam(2e-3))


def loss(params, draft, tokens, labels):
    model = draft.apply(params)
    return -token_log_probs(model.config, model.weights, tokens, labels).mean(where=labels >= 0)


@jax.jit
def step(draft, params, opt_state, tokens, labels):
    grads = jax.grad(loss)(params, draft, tokens, labels)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def train(path, examples):
    draft = Draft.of(path, examples, "lora", rank=8)
    tokens, labels = draft.encode(examples)
    params = draft.init()
    opt_state = jax.jit(OPTIMIZER.init)(params)
    for rows in np.random.default_rng(0).integers(len(examples), size=(STEPS, BATCH)):
        params, opt_state = step(draft, params, opt_state, tokens[rows], labels[rows])
    draft.append(SKILL, params)


def measure(base, path, examples, held_out, general):
    """A report from each gate."""
    lanes = Lanes(path, include_quarantine=True)
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before.bin"), Path(folder, "after.bin")
        gates.dump_logits(base, general, before, tokens=4, route="backbone")
        gates.dump_logits(path, general, after, tokens=4, include_quarantine=True)
        same_logits = gates.logits_compare(before, after)
    return [
        gates.genome_verify(base, path),
        same_logits,
        gates.route_eval(lanes, read_prompts(general), "backbone"),
        gates.route_eval(lanes, held_out, SKILL),
        gates.quality_eval(lanes, held_out, SKILL, train_rows=examples),
    ]


def main(base, out, train_file, gate_file, general, general_gate, train=train):
    with Path(base).open("rb") as source, Path(out).open("xb") as copy:
        shutil.copyfileobj(source, copy)
    examples = read_examples(train_file)
    train(out, examples)
    fit_router(out, SKILL, examples, read_prompts(general))
    reports = measure(base, out, examples, read_examples(gate_file), general_gate)
    gates.skill_gate(out, SKILL, reports, "active")  # raises GateError if a gate failed
    print(f"{SKILL} is active in {out}")


if __name__ == "__main__":
    main(*sys.argv[1:])
