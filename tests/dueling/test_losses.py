import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from jax.test_util import check_grads

from cmfjax import dueling
from tests.dueling import reference
from tests.dueling.reference import ATOMS, BATCH, BRANCHES, close
from tests.support.strictness import strict_dtypes  # noqa: F401

NOW, ONLINE, TARGET = (reference.streams(seed) for seed in range(3))
ACTIONS = np.random.default_rng(0).integers(BRANCHES, size=(BATCH, 2))
REWARD = np.float32([0.3, -1, 0, 9, 0.7, -0.2])
DISCOUNT = np.float32([0.9, 0.5, 0, 0.9, 1, 0.99])
WEIGHTS = np.float32([1, 0.5, 0.25, 0, 1, 0.1])


def test_one_branch_agrees_with_rlax_in_value_and_gradient():
    rng, atoms = np.random.default_rng(0), np.linspace(-10, 10, 51, dtype=np.float32)
    now, online, target = (reference.streams(seed, 64, (4,), 51) for seed in range(3))
    actions, reward = rng.integers(4, size=64), 3 * rng.standard_normal(64, np.float32)
    discount = rng.choice(np.float32([0, 0.9, 0.99, 1]), 64)

    def ours(now):
        targets = dueling.double_q_target(online, target, atoms, reward, discount)
        loss = dueling.categorical_loss(*now, actions[:, None], targets)
        return 64 * loss.mean, loss.per_sample

    def logits(streams):
        value, [advantage] = streams
        return value[:, None] + advantage - advantage.mean(1, keepdims=True)

    def theirs(now):
        selector = np.float32(reference.expected_q(online.value, online.advantages[0], atoms))
        learn = jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))
        each = learn(atoms, logits(now), actions, reward, discount, atoms, logits(target), selector)
        return each.sum(), each

    jax.tree.map(close, *(jax.jit(jax.grad(f, has_aux=True))(now) for f in (ours, theirs)))


@pytest.mark.parametrize(
    ("atoms", "next_atoms"), [(ATOMS, None), ((ATOMS, 2 * ATOMS), ATOMS + REWARD[:, None])]
)
def test_branches_masks_and_weights_match_the_reference(atoms, next_atoms):
    legal = np.array([True, True]), np.array([True, False, True])

    @jax.jit
    def compute(now, online, target):
        targets = dueling.double_q_target(
            online, target, atoms, REWARD, DISCOUNT, legal=legal, next_atoms=next_atoms
        )
        return dueling.categorical_loss(*now, ACTIONS, targets, WEIGHTS)

    wanted = np.zeros(BATCH)
    for branch in range(2):
        support = atoms[branch] if isinstance(atoms, tuple) else atoms
        later = np.broadcast_to(support if next_atoms is None else next_atoms, NOW.value.shape)
        q = reference.expected_q(ONLINE.value, ONLINE.advantages[branch], later)
        valued = reference.probabilities(TARGET.value, TARGET.advantages[branch])
        taken = reference.probabilities(NOW.value, NOW.advantages[branch])
        for row, best in enumerate(np.where(legal[branch], q, -np.inf).argmax(-1)):
            moved = REWARD[row] + DISCOUNT[row] * later[row]
            target = reference.project(moved, valued[row, best], support)
            wanted[row] -= target @ np.log(taken[row, ACTIONS[row, branch]]) / 2
    loss = compute(NOW, ONLINE, TARGET)
    close(loss.per_sample, wanted)
    close(loss.mean, (WEIGHTS * wanted).mean())


def test_only_a_terminal_state_may_lack_a_legal_action():
    legal = np.zeros((BATCH, 2), bool), None
    target, _ = dueling.double_q_target(ONLINE, TARGET, ATOMS, REWARD, DISCOUNT, legal=legal)
    close(target[2], [0, 0, 1, 0, 0])
    assert np.isnan(target).any(-1).tolist() == (DISCOUNT > 0).tolist()


def test_no_gradient_passes_through_the_target():
    def first_atoms(online, target, reward):
        return dueling.double_q_target(online, target, ATOMS, reward, DISCOUNT)[0][:, :2].sum()

    grads = jax.jit(jax.grad(first_atoms, (0, 1, 2)))(ONLINE, TARGET, REWARD)
    assert not any(x.any() for x in jax.tree.leaves(grads))


def test_a_traced_action_out_of_range_gives_nan():
    actions = ACTIONS.copy()
    actions[1, 0] = 2
    loss = jax.jit(dueling.categorical_loss)(*NOW, actions, [np.full((BATCH, 5), 0.2)] * 2)
    assert np.isnan(loss.per_sample).nonzero()[0].tolist() == [1]


SOFT = np.random.default_rng(0).dirichlet(np.ones(5), (2, BATCH))
DIFFERENTIABLE = {
    "expected_q": dueling.expected_q,
    "q_variance": dueling.q_variance,
    "project": lambda v, a, atoms: dueling.project(2 * v, a[0][:, 0], atoms),
    "loss": lambda v, a, _: dueling.categorical_loss(v, a, ACTIONS, list(SOFT), WEIGHTS).mean,
    "barrier": lambda *args: dueling.gap_barrier(dueling.expected_q(*args), health=40.0),
    "concat_q": lambda v, a, atoms: dueling.concat_q(v, dueling.expected_q(v, a, atoms)[1], 2.0),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@jax.numpy_dtype_promotion("standard")  # float64 streams meet float32 atoms
def test_gradients_match_finite_differences(name):
    with jax.enable_x64():
        args = jax.tree.map(lambda x: x.astype(np.float64), (*NOW, ATOMS))
        check_grads(jax.jit(DIFFERENTIABLE[name]), args, order=1, eps=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@jax.numpy_dtype_promotion("standard")  # the test itself adds bfloat16 to float32
def test_logits_of_300_stay_finite(dtype):
    def everything(now, target, atoms):
        q = dueling.expected_q(*now, atoms)
        targets = dueling.double_q_target(now, target, atoms, REWARD.astype(dtype), DISCOUNT)
        outputs = (
            dueling.categorical_loss(*now, ACTIONS, targets),
            dueling.q_variance(*now, atoms),
            dueling.quantile_blend(*now, atoms, 0.5),
            dueling.gap_barrier(q),
            dueling.concat_q(now.value, q[0]),
        )
        return sum(x.sum() for x in jax.tree.leaves(outputs)), targets

    now, target = jax.tree.map(lambda x: (300 * np.sign(x)).astype(dtype), (NOW, TARGET))
    compute = jax.jit(jax.value_and_grad(everything, has_aux=True))
    (total, targets), grads = compute(now, target, ATOMS.astype(dtype))
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves((total, grads)))
    close(np.sum(targets, -1), np.ones((2, BATCH)))


def test_n_step_windows_stop_at_the_end_of_an_episode():
    rewards = np.float32([[1, 2, 4], [1, 2, np.nan], [1, 2, 4], [1, 2, 4]])
    discounts = np.float32([[0.5, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0], [0, 0, 0]])
    truncated = np.array([[0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1]], bool)
    folded = jax.jit(dueling.n_step_return)(rewards, discounts, truncated)
    close(np.array(folded), [[3, 2, 2, 1], [0.125, 0, 0.25, 0], [2, 1, 1, 0]])


def test_n_step_agrees_with_rlax():
    reward, discount, _ = jax.jit(dueling.n_step_return)(REWARD[3:], DISCOUNT[3:])
    close(reward + discount * 7, rlax.discounted_returns(REWARD[3:], DISCOUNT[3:], 7.0)[0])


def test_importance_weights_undo_the_sampling_bias():
    chances = np.float32([0.1, 0.4, 0.025])
    close(dueling.importance_weights(chances) * chances, [0.025] * 3)
    close(dueling.importance_weights(chances, 0.5), [0.5, 0.25, 1])
