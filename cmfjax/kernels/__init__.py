"""The hot reductions, each as an XLA reference and as a Pallas kernel for Hopper GPUs.

Every function takes `impl="auto" | "xla" | "pallas"`. `use` sets what `auto` means for a block.
"""

from cmfjax.kernels.comparison import Comparison, compare_logits
from cmfjax.kernels.dispatch import Impl, use
from cmfjax.kernels.dueling import expected_q
from cmfjax.kernels.entropy import cross_entropy, kl_divergence
from cmfjax.kernels.fused_attention import bf16_attention as bf16_attention
from cmfjax.kernels.linear_entropy import linear_cross_entropy as linear_cross_entropy
from cmfjax.kernels.linear_entropy import linear_kl_divergence as linear_kl_divergence
from cmfjax.kernels.moments import advantage_moments as advantage_moments
from cmfjax.kernels.paged import paged_attention as paged_attention
from cmfjax.kernels.projection import project
from cmfjax.kernels.quantised import int4_product as int4_product
from cmfjax.kernels.quantised import int8_product as int8_product
from cmfjax.kernels.reconstruction import reconstruction_errors
from cmfjax.kernels.selection import quantiles as quantiles
from cmfjax.kernels.selection import thompson_scores as thompson_scores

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
