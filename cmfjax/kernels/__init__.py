"""The hot reductions, each as an XLA reference and as a Pallas kernel for Hopper GPUs.

Every function takes `impl="auto" | "xla" | "pallas"`. `use` sets what `auto` means for a block.

`auto` runs the kernels that `recorded.json` lists for this GPU, and XLA for the rest. `pallas`
needs compute capability 9.0. XLA runs anyway for float64, over 18 actions, a router wider than
8,192, and heads that are no power of two or under 16.

Kernels sum in float32 and in a fixed order. Their gradients are first order and reverse mode only.
On XLA, `dueling.project` uses a faster scatter-add, whose order is not fixed on a GPU.
"""

from cmfjax.kernels.comparison import Comparison, compare_logits
from cmfjax.kernels.dispatch import Impl, use
from cmfjax.kernels.dueling import expected_q
from cmfjax.kernels.entropy import cross_entropy, kl_divergence
from cmfjax.kernels.projection import project
from cmfjax.kernels.reconstruction import reconstruction_errors

__all__ = [
    "Comparison",
    "Impl",
    "compare_logits",
    "cross_entropy",
    "expected_q",
    "kl_divergence",
    "project",
    "reconstruction_errors",
    "use",
]
