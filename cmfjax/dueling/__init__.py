"""Centered dueling Q heads, categorical, quantile or scalar, for any number of action branches.

Shapes: `value` is `[..., Z]`, `advantages` holds one `[..., A_d, Z]` for each of `D` branches, and
`actions` is `[..., D]`. The leading axes are the batch, and may be absent.

`atoms` are `[Z]`, `[..., Z]` or one of those for each branch, strictly increasing. `legal` has
booleans `[A_d]` or `[..., A_d]`, or None, for each branch. Narrow floats are computed and returned
in float32.

Bad shapes and bad concrete values raise `InputError`. A traced value cannot, so a bad support gives
NaN, no legal action gives the action -1, and an action out of range a NaN loss.

foxhunt's tests show only one point of some formulas. These are our choices, and most are
parameters: the linear hinge of `gap_barrier`, `full_utilisation`, `fallback_scale`, the rates and
limits of `DiagnosticSettings`, the `threshold` of an atom in use, a conviction as the gap over the
range of legal Q values, and the order of the overrides in `select_actions`. The p99 is exact, and
the clip bound is only reported. A chained head scales Q to each sample's own trunk RMS; for
foxhunt's moving average, pass yours as `rms`.
"""

from cmfjax.dueling.acting import Selection, select_actions
from cmfjax.dueling.atom_use import AtomStatistics, atom_statistics
from cmfjax.dueling.diagnostics import Diagnostics, DiagnosticSettings
from cmfjax.dueling.distribution import (
    Streams,
    center,
    expected_q,
    q_logits,
    q_quantiles,
    q_variance,
)
from cmfjax.dueling.head import DuelingHead, QuantileHead, ScalarHead, concat_q
from cmfjax.dueling.layout import (
    atoms_from_ranges,
    decode_actions,
    encode_actions,
    join_branch_major,
    split_branch_major,
)
from cmfjax.dueling.losses import Loss, categorical_loss, gap_barrier, importance_weights
from cmfjax.dueling.projection import project
from cmfjax.dueling.selection import (
    boltzmann,
    epsilon_greedy,
    greedy,
    q_gap,
    quantile_blend,
    thompson,
)
from cmfjax.dueling.support import linear_atoms
from cmfjax.dueling.targets import NStep, double_q_target, n_step_return
from cmfjax.dueling.values import double_q_returns, mean_q, quantile_loss, td_loss

__all__ = [
    "AtomStatistics",
    "DiagnosticSettings",
    "Diagnostics",
    "DuelingHead",
    "Loss",
    "NStep",
    "QuantileHead",
    "ScalarHead",
    "Selection",
    "Streams",
    "atom_statistics",
    "atoms_from_ranges",
    "boltzmann",
    "categorical_loss",
    "center",
    "concat_q",
    "decode_actions",
    "double_q_returns",
    "double_q_target",
    "encode_actions",
    "epsilon_greedy",
    "expected_q",
    "gap_barrier",
    "greedy",
    "importance_weights",
    "join_branch_major",
    "linear_atoms",
    "mean_q",
    "n_step_return",
    "project",
    "q_gap",
    "q_logits",
    "q_quantiles",
    "q_variance",
    "quantile_blend",
    "quantile_loss",
    "select_actions",
    "split_branch_major",
    "td_loss",
    "thompson",
]
