"""The share of neighbouring topics that a label skill takes, as taught and at a fixed recall.

    python -m tools.benchmarks.neighbours banking.cmf GATE NEIGHBOURS

The second figure raises the similarity threshold until recall falls to `--recall`. It compares
skills at one point of their curves, and changes no file.
"""

import argparse
import math

import numpy as np

from cmfjax.data import read_prompts
from cmfjax.routing import Lanes


def similarities(lanes, path):
    """Minus infinity for a prompt that no label skill answers."""
    decisions = lanes.decide([row.request for row in read_prompts(path)])
    return np.array([d.choice.similarity if d.skill and d.choice else -np.inf for d in decisions])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("file", "own_prompts", "neighbours"):
        parser.add_argument(name)
    parser.add_argument("--recall", type=float, default=0.9)
    args = parser.parse_args()
    lanes = Lanes(args.file)
    own, near = (similarities(lanes, path) for path in (args.own_prompts, args.neighbours))
    raised = np.sort(own)[-math.ceil(args.recall * len(own))]
    for name, least in (("As taught", -np.inf), ("Raised", raised)):
        hits, taken = ((np.isfinite(x) & (x >= least)).sum() for x in (own, near))
        print(f"{name}: recall {hits / len(own):.3f}, and {taken} of {len(near)} neighbours taken")


if __name__ == "__main__":
    main()
