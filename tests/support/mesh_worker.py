"""Work on a mesh, in a process of its own, since the number of devices is fixed at JAX's start.

    python -m tests.support.mesh_worker DEVICES whole|sharded [FILE [PORT RANK]]

It prints its findings as JSON. With a port, it is one of two processes on the loopback address.
"""

import hashlib
import json
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cmfjax import devices
from cmfjax.engine import Engine, Request, Shapes, scheduler
from cmfjax.engine.paths import describe_path
from cmfjax.engine.scoring import score_replies
from cmfjax.gates.checks.identity import check_identity
from cmfjax.model import generate
from cmfjax.model.packing import Example
from cmfjax.routing import Lanes
from cmfjax.skills.tuning.step import placed
from cmfjax.skills.tuning.training import Recipe, train_skill
from cmfjax.training import Bounds, Guard, ModelAnchors
from cmfjax.training.losses import token_nll
from tests.support import tiny


def digest(tree):
    leaves = jax.tree.leaves(devices.current().fetch(tree))
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()


def share(array):
    return array.addressable_shards[0].data.size / array.size


def share_of_rows(model):
    """How much of a decoding step one device runs."""
    engine = Engine({None: model}, Shapes.of(64, devices=devices.current().count), 1 << 20)
    engine.submit(Request([5], 1))
    return share(engine._run([scheduler.plan(engine._schedule)[1]])[1][0])


def guarded_loop():
    """Four steps of a user's own loop. The second and third are spoilt in the last row alone."""
    inputs, labels = np.eye(8, dtype=np.float32), np.arange(8)
    anchors = ModelAnchors(lambda weight, x: x @ weight, inputs, labels)
    guard = Guard(optax.sgd(1.0, 0.5), anchors, Bounds(retention=0), check_every=1)

    @jax.jit
    def step(guard, state, batch):
        def loss(weight):
            return token_nll(batch[0] @ weight, batch[1]).sum()

        value, grads = jax.value_and_grad(loss)(state.params)
        state, report = guard.update(state, grads, value)
        return placed(devices.current(), state), report

    with_nan, mislabelled = inputs.copy(), (inputs * np.float32([1] * 7 + [20]), labels % 7)
    with_nan[-1] = np.nan
    state, reasons, kept = placed(devices.current(), jax.jit(Guard.init)(guard, inputs)), [], []
    for batch in [(inputs, labels), (with_nan, labels), mislabelled, (inputs, labels)]:
        state, report = step(guard, state, devices.current().by_rows(batch))
        reasons.append([int(copy.data) for copy in report.verdict.reason.addressable_shards])
        kept.append(digest(state.current))
    return {
        "reasons": reasons,
        "kept": kept,
        "params": devices.current().fetch(state.params).tolist(),
    }


def train(model):
    frame = model.frame
    task = [Example(frame.encode_prompt(f"say {n}"), frame.encode_reply("ok")) for n in range(40)]
    general = [Example(frame.encode_prompt(text), [5, 6]) for text in ("hi", "why", "who", "how")]
    # The drift bound refuses some of these steps, and accepts others.
    recipe = Recipe(range(2, 3), 6, 3e-2, 24, 2, 0.1, Bounds(-1, 4.0), 1, 0)
    curves = train_skill(model, task, general[:2], general[2:], recipe).log["curves"]
    return {name: curves[name] for name in ("task_loss", "retention_loss", "drift", "reason")}


def route_and_gate(path):
    lanes = Lanes(path)
    model = lanes.lane()
    # Enough for every device to get some.
    general = tiny.short_general_prompts()[:100]
    prompts = general + [row["prompt"] for row in tiny.parcel_examples(range(10))]
    decisions = lanes.decide(prompts)
    framed = [model.frame.encode_prompt(prompt) for prompt in general]
    together = dict(lanes.logits(general, decisions[:100], 2))
    [(_, alone)] = lanes.logits(general[-1:], decisions[99:100], 2)
    found = {
        "skills": [decision.skill for decision in decisions],
        "phi": digest(lanes.phi(prompts)),
        "replies": generate(model, framed, 3),
        "logits": [together[index][:, 0].tolist() for index in range(100)],
        "alone_as_together": alone.tobytes() == together[99].tobytes(),
        "loss": score_replies(model, [Example(p, [5, 6]) for p in framed]).loss.tolist(),
        "path": describe_path(model.config),
        "share": share(model.weights.embedding.weight),
        "share_of_rows": share_of_rows(model),
        "g2": check_identity(lanes, Lanes(path), prompts, decisions, 2),
    }
    if devices.current().count > 1:
        other, norm = Lanes(path), jnp.nextafter(model.weights.final_norm, 9)
        other._lanes[None] = replace(model, weights=replace(model.weights, final_norm=norm))
        found["planted"] = check_identity(lanes, other, general[:1], decisions[:1], 2)
    return found | {"training": train(model)}


def main(local_devices, weights, path=None, port=None, rank=None):
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(local_devices))
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    with devices.use(shard_weights=weights == "sharded"):
        found = {"loop": guarded_loop()} | (route_and_gate(path) if path else {})
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
