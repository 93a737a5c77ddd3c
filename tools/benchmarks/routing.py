"""The cost of routing with 2 and with 200 descriptors, and the memory that unused skills hold.

    python -m tools.benchmarks.routing

Each skill replaces one matrix of the last layer. The descriptors are random, at the rank that
`route-fit` writes, since the cost does not depend on their values.
"""

import argparse
import gc
import shutil
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

from cmfjax import cmf
from cmfjax.cmf.genome import binding
from cmfjax.cmf.hashing import hex64
from cmfjax.data.builtin import general_prompts
from cmfjax.model import convert
from cmfjax.model.chat.frames import Frames
from cmfjax.routing import Lanes
from cmfjax.routing.descriptors import Descriptor, skills_hash
from cmfjax.routing.phi import phi_spec
from tools.support.timing import best_seconds, describe_machine

RANK, PROMPTS = 64, 128


def add_skills(path, count):
    file = cmf.open(path)
    last = file.header["arch"]["num_layers"] - 1
    name = f"model.layers.{last}.mlp.up_proj.weight"
    record = {
        "kind": "ffn_replace",
        "layers": [last],
        "overrides": [{"name": name, "base_hash": hex64(file.tensors[name].hash)}],
        "bound": binding(file.header),
        "state_effect": {
            "first_affected_layer": last,
            "switch": "sequence_start",
            "state_bytes_added": 0,
        },
        "status": "quarantine",
    }
    matrix = file.dequantize(name)
    for number in range(count):
        tensor = cmf.Tensor(f"skill.s{number}.{name}", "bf16", matrix)
        cmf.append_skill(path, record | {"id": f"s{number}"}, [tensor])


def add_router(path):
    file, rng = cmf.open(path), np.random.default_rng(0)
    hidden, layer = file.header["arch"]["hidden_size"], file.header["arch"]["num_layers"] * 2 // 5

    def descriptor():
        rows = rng.normal(0, 0.1 / np.sqrt(hidden), (RANK + 1, hidden))
        return Descriptor(rows[0], rows[1:]).to_json(layer)

    def edit(header):
        for skill in header["skills"]:
            skill["selection"] = descriptor()
        header["router"] = {
            "version": 2,
            "policy": "backbone_gated",
            "granularity": "request",
            "phi": phi_spec(Frames.from_file(file).classic, layer),
            "base": descriptor(),
            "margin": 1.0,  # no skill can beat it, so all of them stay unused
        }
        header["router"]["skills_hash"] = hex64(skills_hash(header))
        header["routing"] = {"temperature": 0.1, "novelty_theta": 1, "samples": 0, "target_fpr": 0}

    cmf.update_header(path, edit)


def resident_megabytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    prompts = [row.prompt for row in general_prompts() if len(row.prompt) < 80][:PROMPTS]
    lanes, runs, memory = {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        convert(args.model, Path(folder) / "base.cmf")
        for count in (2, 200):
            path = shutil.copy(Path(folder) / "base.cmf", Path(folder) / f"{count}.cmf")
            add_skills(path, count - 1)
            add_router(path)
            before = resident_megabytes()
            lanes[count] = opened = Lanes(path, include_quarantine=True)
            phi = opened.phi(prompts)
            opened.decide(prompts)
            router = sum(leaf.nbytes for leaf in jax.tree.leaves(opened.policy.router)) / 1e6
            unused = resident_megabytes() - before - router
            opened.lane("s0")
            memory[count] = (router, unused, resident_megabytes() - before - router)
            runs[count, "whole"] = partial(opened.decide, prompts)
            runs[count, "decision"] = partial(opened.policy.decide, phi)
        seconds = best_seconds(runs, args.rounds)

    print(f"{describe_machine()}; {len(prompts)} prompts\n")
    print("| | 2 descriptors | 200 descriptors | Ratio |\n| --- | --- | --- | --- |")
    rows = {
        "Routing, ms a prompt": [1e3 * seconds[n, "whole"] / len(prompts) for n in lanes],
        "Of which the decision": [1e3 * seconds[n, "decision"] / len(prompts) for n in lanes],
        "Descriptors in memory, MB": [memory[n][0] for n in lanes],
        "Weights in memory with no skill used, MB": [memory[n][1] for n in lanes],
        "Weights in memory with one skill used, MB": [memory[n][2] for n in lanes],
    }
    for name, (few, many) in rows.items():
        print(f"| {name} | {few:.2f} | {many:.2f} | {many / few:.2f} |")


if __name__ == "__main__":
    main()
