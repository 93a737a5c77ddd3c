"""The hot reductions, each as an XLA reference and as a Pallas kernel for Hopper GPUs.

Every function takes `impl="auto" | "xla" | "pallas"`. `use` sets what `auto` means for a block.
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
