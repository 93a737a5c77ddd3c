import jax
import numpy as np
import pytest
import rlax
from hypothesis import given, settings
from hypothesis import strategies as st

from cmfjax import dueling
from tests.dueling import reference
from tests.dueling.reference import close
from tests.support.strictness import strict_dtypes  # noqa: F401

RNG = np.random.default_rng(0)
EVEN = np.linspace(-10, 10, 51, dtype=np.float32)
SUPPORTS = {
    "even": EVEN,
    "nearly even": EVEN + RNG.uniform(-0.04, 0.04, 51).astype(np.float32),
    "uneven": np.sinh(EVEN / 3),
    "per sample": np.sort(RNG.uniform(-10, 10, (32, 51)).astype(np.float32)),
}


@pytest.mark.parametrize(
    ("reward", "wanted"),
    [
        (0, [0, 1, 0]),
        (5, [0, 0, 1]),
        (1, [0, 0, 1]),
        (-np.inf, [1, 0, 0]),
        (-0.25, [0.25, 0.75, 0]),
    ],
)
def test_a_terminal_target_keeps_its_mass(reward, wanted):
    found = dueling.project(np.full(3, reward), np.float32([0.25, 0.25, 0.5]), np.array([-1, 0, 1]))
    assert found.tolist() == wanted


@pytest.mark.parametrize("kind", SUPPORTS)
def test_agrees_with_rlax(kind):
    rng, atoms = np.random.default_rng(1), SUPPORTS[kind]
    each = np.broadcast_to(atoms, (32, 51))
    targets = np.concatenate([rng.uniform(-16, 16, (32, 20)), each[:, ::5]], 1, dtype=np.float32)
    probs = rng.dirichlet(np.full(31, 0.3), 32).astype(np.float32)
    wanted = jax.jit(jax.vmap(rlax.categorical_l2_project))(targets, probs, each)
    close(dueling.project(targets, probs, atoms), wanted, 1e-6)
    close(jax.jit(jax.vmap(dueling.project))(targets, probs, each), wanted, 1e-6)


def test_the_atoms_project_onto_themselves_exactly():
    probs = np.random.default_rng(2).dirichlet(np.ones(51)).astype(np.float32)
    for atoms in (EVEN, SUPPORTS["uneven"], EVEN / 7 + 1000):
        close(dueling.project(atoms, probs, atoms), probs, 0)


NUMBERS = st.floats(-(2.0**40), 2.0**40, width=32).map(lambda x: x if abs(x) > 1e-20 else 0.0)


@settings(deadline=None, derandomize=True, max_examples=200)
@given(
    atoms=st.sampled_from([2, 8, 9]).flatmap(lambda n: st.sets(NUMBERS, min_size=n, max_size=n)),
    targets=st.lists(NUMBERS | st.sampled_from([-np.inf, np.inf]), min_size=4, max_size=4),
)
def test_mass_is_conserved_on_any_support(atoms, targets):
    atoms, probs = np.float32(sorted(atoms)), np.float32([0.1, 0.2, 0.3, 0.15, 0.25])
    targets = np.float32([*targets, atoms[1]])
    found = np.asarray(dueling.project(targets, probs, atoms))
    assert (found >= 0).all()
    close(found.sum(), 1, 1e-6)
    close(found, reference.project(targets, probs, atoms), 1e-6)


def test_a_nan_target_is_not_hidden():
    assert np.isnan(dueling.project(np.float32([0, np.nan, 1]), np.ones(3), [-1, 0, 1])).any()
