"""How far the pure request is from `Lanes` on a taught file.

python -m tools.checks.pure_request banking.cmf "My card has not arrived" "Who wrote Hamlet?"
"""

import sys

import jax
import numpy as np

from cmfjax.routing import Lanes, RoutedModel


def main(path, *prompts):
    lanes = Lanes(path)
    routed = RoutedModel.of(lanes)
    batch, request = jax.device_put(routed.encode(prompts)), jax.jit(RoutedModel.__call__)
    with jax.transfer_guard("disallow"):
        decided, logits = request(routed, *batch)
    decided, logits = jax.device_get((decided, logits))
    decisions = lanes.decide(prompts)
    print(f"φ differs by {abs(decided.phi - lanes.phi(prompts)).max():.1e}")
    for index, [expected] in sorted(lanes.logits(prompts, decisions, 0), key=lambda pair: pair[0]):
        gap = np.abs(logits[index] - expected).max()
        print(
            f"{routed.names[decided.scores.target[index]]} and {decisions[index].target}: "
            f"logits up to {abs(expected).max():.0f} differ by {gap:.1e}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
