"""The strict profile, from rows to an accepted update and then a refused one.

    python tools/examples/strict_roster.py MODEL.cmf

The tokens and digests are made up, so any small model will do.
"""

import hashlib
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax

from cmfjax.model import forward, load
from cmfjax.training import Canary, strict
from cmfjax.training.strict import CanarySpec, Group, GroupKind, Row, Truth, build_view


def named(text):
    return hashlib.sha256(text.encode()).digest()


DOMAIN = strict.Domain(
    manifests=[strict.Manifest(named("manifest"), caps=(8, 64, 4, 4096))],
    window=21,
    pad_id=0,
    mask_id=1,
    block_size=2,
    batch_size=1,
    mask_permille=300,
    training_seed="7",
    mask_policy=named("mask policy"),
)
TASK = strict.Task(
    named("task"),
    strict.TaskContent(named("query"), named("program"), named("result")),
    truths=(Truth.TRUE, Truth.FALSE, Truth.TRUE),
    goal_witness=(*map(named, "abcd"), 1, 1),
)
HISTORY = strict.Origin(
    transition=strict.Transition.PROPOSAL,
    lineage_instance=named("first run"),
    predecessor_instance=named("first run"),
    predecessor_word=4,
    predecessor_logical=named("logical before"),
    predecessor_state=named("state before"),
    successor_instance=named("first run"),
    successor_word=7,
    successor_logical=named("logical after"),
    successor_state=named("state after"),
    model_generation=0,
    stream_serial=2**40,
    family_id=2,
    proposal=5,
    model_geometry_digest=named("geometry"),
    model_numerical_digest=named("numerics"),
)
# The episode is trusted only if a fresh execution reproduces it.
RERUN = replace(
    HISTORY,
    predecessor_instance=named("second run"),
    predecessor_word=0,
    successor_instance=named("second run"),
    successor_word=3,
)
BRANCHES = [([20], [3]), ([21], [4, 22]), ([23, 24], [3])]
ROWS = [
    Row.of(
        build_view(DOMAIN, [10, 11, 12, 13, 14, 15], 3, branches=BRANCHES), DOMAIN, origin=HISTORY
    ),
    Row.of(build_view(DOMAIN, [16, 17, 18, 19, 20, 21, 22], 2), DOMAIN),
    Row.of(build_view(DOMAIN, [25, 26, 3, 4, 3], 2), DOMAIN, task_content=TASK.content),
]
ANCHOR_ROWS = {GroupKind.RETENTION_LANGUAGE: 1, GroupKind.RETENTION_SYMBOLIC: 2}
OBJECTIVE = strict.Objective(
    evaluator_min=-2.0,
    evaluator_max=3.0,
    coefficients=strict.frozen_coefficients(-2.0, 3.0),
    cost_unit=named("cost unit"),
    cost_cap=100,
    truth_tokens=(2, 3, 4, 5),
    groups=[Group(kind, [ANCHOR_ROWS.get(kind, 0)], 1) for kind in GroupKind],
    canaries=[
        CanarySpec(Canary.SYMBOLIC_UTILITY, 2, 0.0, 1.0, obligations=(1, 2, 3)),
        CanarySpec(Canary.RETAINED_BEHAVIOR, 1, -0.2, 1.0, protected=(5,)),
        CanarySpec(Canary.LOGIT_DRIFT, 1, 0.0, 5.0),
        CanarySpec(Canary.GOAL_CHAIN, 2, 0.0, 0.0, obligations=(1, 2, 3)),
        CanarySpec(Canary.RESOURCE_LIMITS, 0, 0.0, 1.0, memory_limit=2**36, work_limit=2**50),
    ],
)


def main(path):
    model = load(path)

    def run(weights, tokens, positions, mask):
        return forward(model.config, weights, tokens, positions, mask)

    roster = strict.admit(ROWS, OBJECTIVE, DOMAIN, TASK)
    guard = strict.StrictGuard(optax.sgd(1e-4), run, roster, model_work=10**12)
    candidates = strict.pack_origins([RERUN])

    @jax.jit
    def step(guard, state, boost):
        ports = strict.select(guard.roster, state.coordinates, candidates=candidates)

        def loss_fn(weights):
            logits = strict.view_logits(run, weights, ports.columns)
            return boost * strict.objective_loss(ports, logits)[0]

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return *guard.update(state, grads, loss, ports), loss / boost

    print(f"objective {roster.identity.hex()}")
    state = guard.init(model.weights)
    for boost in (1, 1, 1e5):
        state, verdict, loss = step(guard, state, jnp.float32(boost))
        outcome = f"refused: {guard.explain(verdict)}" if verdict.reason else "accepted"
        print(f"loss {loss:.4f}, cursor {state.coordinates[0, 0]}, {outcome}")


if __name__ == "__main__":
    main(sys.argv[1])
