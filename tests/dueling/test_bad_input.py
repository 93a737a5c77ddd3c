import re

import jax
import numpy as np
import pytest

from cmfjax import dueling as d
from cmfjax.errors import InputError
from tests.dueling import reference
from tests.dueling.reference import ATOMS

STREAMS = V, A = reference.streams(0)
KEY, Q = jax.random.key(0), [np.zeros((6, 2)), np.zeros((6, 3))]
ACTIONS, TARGETS = np.zeros((6, 2), int), [V, V]
FLAT = np.float32([0, 1, 1, 2, 3])

CASES = {
    "advantages[1] has shape [6, 3, 4], but must be [6, any, 5]": lambda: d.expected_q(
        V, (A[0], A[1][..., :4]), ATOMS
    ),
    "advantages[0] has shape [1, 2, 5]": lambda: d.q_logits(V, [A[0][:1]]),
    "must be a tuple with one array for each branch": lambda: d.expected_q(V, A[0], ATOMS),
    "advantages holds no branch": lambda: d.expected_q(V, (), ATOMS),
    "branch 1 is empty": lambda: d.expected_q(V, (A[0], A[1][:, :0]), ATOMS),
    "branch 0 is empty": lambda: d.DuelingHead((0, 2)).init(KEY, V, ATOMS),
    "atoms has shape [4], but must be [5] or [6, 5]": lambda: d.expected_q(V, A, ATOMS[:4]),
    "atoms has 3 entries, but there are 2 branches": lambda: d.expected_q(V, A, [ATOMS] * 3),
    "atoms is not sorted: atom 0 is 4 and atom 1 is 1": lambda: d.project(V, V, ATOMS[::-1]),
    "atoms[1] has a step of zero width: atom 1 is 1": lambda: d.expected_q(V, A, (ATOMS, FLAT)),
    "zero width in sample [5]": lambda: d.expected_q(V, A, np.stack([ATOMS] * 5 + [FLAT])),
    "atoms has a step of zero width": lambda: jax.jit(lambda v: d.expected_q(v, A, FLAT))(V),
    "the support has a step of zero width": lambda: d.linear_atoms(1, 1, 5),
    "the support is not sorted": jax.jit(lambda: d.linear_atoms(1, -1, 5)),
    "needs at least 2 atoms, not 1": lambda: d.project(V, V, [0.0]),
    "atoms must be finite": lambda: d.project(V, V, [0, np.inf]),
    "probs has shape [6, 4], but must be [6, 5]": lambda: d.project(V, V[:, :4], ATOMS),
    "levels must lie in [0, 1], not 90": lambda: d.q_quantiles(V, A, ATOMS, [90]),
    "q[1] has shape [5, 3]": lambda: d.greedy([Q[0], Q[1][:5]]),
    "legal[0] leaves a sample with no legal": lambda: d.greedy(Q, legal=[[False, False], None]),
    "legal[0] must be booleans": lambda: d.greedy(Q, legal=[[0, -np.inf], None]),
    "legal[1] has shape [2]": lambda: d.q_gap(Q, legal=[None, [True, True]]),
    "epsilon must lie in [0, 1], not 5": lambda: d.epsilon_greedy(KEY, Q, 5),
    "temperature must lie in [0, inf], not -1": lambda: d.boltzmann(KEY, Q, -1),
    "reward has shape [6, 1]": lambda: d.double_q_target(STREAMS, STREAMS, ATOMS, V[:, :1], 1),
    "discount must lie in [0, 1]": lambda: d.double_q_target(STREAMS, STREAMS, ATOMS, 0, 99),
    "online has advantages of shapes": lambda: d.double_q_target(STREAMS, (V, A[:1]), ATOMS, 0, 1),
    "actions has shape [6], but must be [6, 2]": lambda: d.categorical_loss(
        V, A, ACTIONS[:, 0], TARGETS
    ),
    "actions holds 2, outside 0 to 1": lambda: d.categorical_loss(V, A, ACTIONS + 2, TARGETS),
    "actions must be integers": lambda: d.categorical_loss(V, A, ACTIONS / 1, TARGETS),
    "targets has 1 entries": lambda: d.categorical_loss(V, A, ACTIONS, [V]),
    "probabilities must be above 0": lambda: d.importance_weights(np.float32([0.5, 0])),
    "rewards holds no step": lambda: d.n_step_return(V[:, :0], 1),
    "not a whole number of samples": lambda: d.split_branch_major(np.zeros(26), (2, 3), 5),
    "holds 6, outside 0 to 5": lambda: d.decode_actions(6, (2, 3)),
    "too many choices": lambda: d.decode_actions(0, (3,) * 20),
    "do not give 3 atoms": lambda: d.atoms_from_ranges(np.float32([[-1, 1, 0.5]]), 3),
    "follow 3 branches, not 2": lambda: d.Diagnostics.init(3).update(V, A),
    "rate must lie in (0, 1]": lambda: d.DiagnosticSettings(rate=0),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises(InputError, match=re.escape(message)):
        CASES[message]()
