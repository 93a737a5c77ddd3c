import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import dueling, kernels
from cmfjax.dueling import distribution
from tests.dueling import reference
from tests.dueling.reference import ATOMS, BATCH, COUNT, close
from tests.support.strictness import strict_dtypes  # noqa: F401

STREAMS = reference.streams(0)
PER_SAMPLE = ATOMS * np.arange(1, BATCH + 1, dtype=np.float32)[:, None] / 4


def centers_each_state_on_its_own():
    [logits] = dueling.q_logits(np.zeros((2, 1)), [np.float32([[1, 3], [10, 30]])[..., None]])
    close(logits[..., 0], [[-1, 1], [-10, 10]])


def matches_the_reference():
    for q, advantage in zip(dueling.expected_q(*STREAMS, ATOMS), STREAMS.advantages, strict=True):
        close(q, reference.expected_q(STREAMS.value, advantage, ATOMS))


def ignores_what_a_branch_has_in_common():
    offset = 3 * reference.streams(1).value[:, None]
    shifted = (STREAMS.advantages[0] + offset, STREAMS.advantages[1] - offset)
    for statistic in (dueling.expected_q, dueling.q_variance):
        before, after = statistic(*STREAMS, ATOMS), statistic(STREAMS.value, shifted, ATOMS)
        jax.tree.map(close, after, before)


def finds_the_centered_quantiles():
    found = dueling.q_quantiles(*STREAMS, ATOMS, (0.1, 0.5, 0.9))
    for quantiles, advantage in zip(found, STREAMS.advantages, strict=True):
        wanted = [reference.quantile(STREAMS.value, advantage, ATOMS, p) for p in (0.1, 0.5, 0.9)]
        close(quantiles, np.stack(wanted, axis=-1))


def the_barrier_sees_the_centered_gap():
    # Uncentered, both actions sit on the top atom and tie. Centered, they are well apart.
    q = dueling.expected_q(np.zeros((1, 2)), [np.float32([[[0, 21], [0, 19]]])], [0.0, 1.0])
    close(dueling.gap_barrier(q), [[0]])
    close(dueling.gap_barrier(q, health=20.0), [[1 - np.tanh(0.5)]])


CENTERING_CASES = [
    centers_each_state_on_its_own,
    matches_the_reference,
    ignores_what_a_branch_has_in_common,
    finds_the_centered_quantiles,
    the_barrier_sees_the_centered_gap,
]
FAULTS = {
    "removed": lambda x: x,
    "over the batch": lambda x: x - x.mean(0, keepdims=True),
    "over the atoms": lambda x: x - x.mean(-1, keepdims=True),
    "over actions and atoms": lambda x: x - x.mean((-2, -1), keepdims=True),
    "over batch and actions": lambda x: x - x.mean((0, 1), keepdims=True),
}


@pytest.mark.parametrize("case", CENTERING_CASES)
def test_centering(case):
    case()


@pytest.mark.parametrize("fault", FAULTS)
def test_the_centering_cases_catch_a_planted_fault(fault, monkeypatch):
    for module in (distribution, kernels.dueling):
        monkeypatch.setattr(module, "centered", FAULTS[fault])
    missed = set()
    for case in CENTERING_CASES:
        try:
            with jax.disable_jit():
                case()
            missed.add(case)
        except AssertionError:
            pass
    # With one atom, or one sample, that axis cannot matter.
    blind = {
        "over actions and atoms": {centers_each_state_on_its_own},
        "over batch and actions": {the_barrier_sees_the_centered_gap},
    }
    assert missed == blind.get(fault, set())


def test_logits_average_to_the_value_in_every_branch():
    for logits, advantage in zip(dueling.q_logits(*STREAMS), STREAMS.advantages, strict=True):
        close(logits.mean(1), STREAMS.value)
        close(np.diff(logits, axis=1), np.diff(advantage, axis=1))


@pytest.mark.parametrize(
    "atoms", [PER_SAMPLE, (ATOMS, ATOMS + 1), (PER_SAMPLE, ATOMS), ATOMS.tolist()]
)
def test_every_kind_of_support(atoms):
    supports = atoms if isinstance(atoms, tuple) else (atoms, atoms)
    for compute in (dueling.expected_q, jax.jit(dueling.expected_q)):
        found = compute(*STREAMS, atoms)
        for q, advantage, support in zip(found, STREAMS.advantages, supports, strict=True):
            close(q, reference.expected_q(STREAMS.value, advantage, support))


def test_linear_atoms_for_each_sample():
    close(dueling.linear_atoms(np.float32([0, -2]), 2, 3), [[0, 1, 2], [-2, 0, 2]])


def test_the_batch_may_have_any_axes():
    wanted = dueling.expected_q(*STREAMS, PER_SAMPLE)
    jax.tree.map(close, jax.vmap(dueling.expected_q)(*STREAMS, PER_SAMPLE), wanted)
    folded = jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), (*STREAMS, PER_SAMPLE))
    close(dueling.expected_q(*folded)[1].reshape(BATCH, 3), wanted[1])


@pytest.mark.parametrize("offset", [0, 10_000])
def test_variance_holds_far_from_zero(offset):
    probs = reference.probabilities(STREAMS.value, STREAMS.advantages[1])
    wanted = probs @ ATOMS**2 - (probs @ ATOMS) ** 2
    close(dueling.q_variance(*STREAMS, ATOMS + offset)[1], wanted, 2e-5)


def test_a_quantile_is_the_first_atom_that_reaches_its_level():
    levels = (0, 0.25, 0.26, 0.5, 1)
    [found] = dueling.q_quantiles(np.zeros(4), [np.zeros((1, 4))], [1, 2, 3, 4], levels)
    close(found, [[1, 1, 2, 2, 4]])


def test_bfloat16_is_computed_in_float32():
    value, advantages = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), STREAMS)
    q = dueling.expected_q(value, advantages, jnp.asarray(ATOMS, jnp.bfloat16))[1]
    close(q, reference.expected_q(value, advantages[1], ATOMS))


def test_a_traced_unsorted_support_spoils_only_its_own_sample():
    atoms = PER_SAMPLE.copy()
    atoms[2] = atoms[2, ::-1]
    q = jax.jit(dueling.expected_q)(*STREAMS, atoms)[0]
    assert np.isnan(q).all(-1).tolist() == [sample == 2 for sample in range(BATCH)]


def test_the_branch_major_buffer_holds_one_branch_after_another():
    buffer = np.arange(BATCH * 5 * COUNT)
    first, second = dueling.split_branch_major(buffer, (2, 3), COUNT)
    assert first[4, 1, 3] == (4 * 2 + 1) * COUNT + 3
    assert second[4, 1, 3] == BATCH * 2 * COUNT + (4 * 3 + 1) * COUNT + 3
    close(dueling.join_branch_major((first, second)), buffer)


def test_action_numbers_count_like_numpy_indices():
    branches, numbers = (4, 3, 1, 2), np.arange(24)
    actions = np.stack(np.unravel_index(numbers, branches), axis=-1)
    close(dueling.decode_actions(numbers, branches), actions)
    close(dueling.encode_actions(actions, branches), numbers)
    assert jax.jit(lambda x: dueling.encode_actions(x, (4, 3)))(np.array([1, -1])) == -1
    assert jax.jit(lambda x: dueling.decode_actions(x, (4, 3)))(12).tolist() == [-1, -1]
