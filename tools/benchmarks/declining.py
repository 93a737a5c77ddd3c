"""What a label skill takes of its own messages as people type them, and of other messages.

    python -m tools.benchmarks.declining banking.cmf GATE NEIGHBOURS

The raised figures move the similarity threshold until recall falls to `--recall`. They compare
skills at one point of their curves, and change no file.
"""

import argparse
import math
import random

import numpy as np

from cmfjax.cli.runtime import configure_jax
from cmfjax.data import read_prompts
from cmfjax.data.variants import SLICES, vary
from cmfjax.routing import Lanes

# Model-written, and in no set that is fitted on.
CHATTER = (
    "We moved house in the spring, and things have been hectic ever since.",
    "A friend recommended you to me a while ago.",
    "The children start their new school on Monday, so mornings are busy.",
    "You can usually reach me after five.",
    "Last weekend we drove to the coast, and it rained the whole time.",
    "I have copied my partner on this note.",
    "I only noticed while tidying my desk.",
    "I do not use computers very often, so bear with me.",
)
INSTRUCTIONS = ("Render this in Dutch: {}", "{}\n\nIs that good grammar?", "Make it rhyme:\n{}")


def long_email(request, seed):
    """About 330 words, with the request anywhere among them."""
    rng = random.Random(seed)
    body = rng.choices(CHATTER, k=30)
    body.insert(rng.randrange(31), request if request.endswith((".", "?", "!")) else f"{request}.")
    return f"Good afternoon,\n\n{' '.join(body)}\n\nKind regards,\nA reader in the north"


def similarities(lanes, texts):
    """Minus infinity for a prompt that no label skill answers."""
    decisions = lanes.decide(texts)
    return np.array([d.choice.similarity if d.skill and d.choice else -np.inf for d in decisions])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("file", "own_prompts", "neighbours"):
        parser.add_argument(name)
    parser.add_argument("--recall", type=float, default=0.95)
    args = parser.parse_args()
    configure_jax()
    lanes, rows = Lanes(args.file), read_prompts(args.own_prompts)
    texts = [row.prompt for row in rows]
    own = similarities(lanes, texts)
    near = similarities(lanes, [row.prompt for row in read_prompts(args.neighbours)])
    raised = np.sort(own)[-math.ceil(args.recall * len(own))]
    for name, least in (("As taught", -np.inf), ("Raised", raised)):
        hits, taken = ((np.isfinite(x) & (x >= least)).sum() for x in (own, near))
        print(f"{name}: recall {hits / len(own):.3f}, and {taken} of {len(near)} neighbours taken")
    retyped = {name: [vary(row, name, for_fitting=False) for row in rows] for name in SLICES}
    retyped["inside a long e-mail"] = [long_email(text, text) for text in texts]
    retyped["a long e-mail with no request"] = [long_email("That is all.", n) for n in range(100)]
    retyped["quoted in another request"] = [
        INSTRUCTIONS[n % len(INSTRUCTIONS)].format(text) for n, text in enumerate(texts)
    ]
    for name, asked in retyped.items():
        print(
            f"Taken, {name}: {np.isfinite(similarities(lanes, asked)).mean():.3f} of {len(asked)}"
        )


if __name__ == "__main__":
    main()
