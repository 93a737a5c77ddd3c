import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import dueling
from cmfjax.errors import InputError
from tests.dueling import reference
from tests.dueling.reference import ATOMS, BATCH, close
from tests.support.strictness import strict_dtypes  # noqa: F401

TRUNK = np.random.default_rng(0).standard_normal((BATCH, 7), np.float32)


def rms(x):
    return np.sqrt(np.mean(np.square(x), -1, keepdims=True))


def random_params(head):
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(head.init, jax.random.key(0), TRUNK, ATOMS)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 3, shapes)


def test_each_sample_is_scaled_on_its_own():
    q, wanted = np.float32([[3, -4], [300, 400], [3e-7, 0]]), np.float32([1, 2, 3])
    joined = dueling.concat_q(TRUNK[:3], q, wanted, fallback_scale=1e6)
    close(joined[:, :7], TRUNK[:3], 0)
    close(joined[:, 7:], [*(q / rms(q) * wanted[:, None])[:2], [0.3, 0]])


def test_zero_q_has_a_finite_gradient():
    grad = jax.jit(jax.grad(lambda q: dueling.concat_q(TRUNK, q).sum()))(np.zeros((BATCH, 2)))
    close(grad, np.ones((BATCH, 2)))


def test_a_chained_branch_reads_the_scaled_q_of_the_one_before():
    head = dueling.DuelingHead((2, 3), chained=True)
    params = random_params(head)

    def dense(name, x):
        return x @ params["params"][name]["kernel"] + params["params"][name]["bias"]

    value, first = dense("value", TRUNK), dense("advantage_0", TRUNK).reshape(BATCH, 2, 5)
    q = reference.expected_q(value, first, ATOMS)
    second = dense("advantage_1", np.hstack([TRUNK, q / rms(q) * rms(TRUNK)])).reshape(BATCH, 3, 5)
    found = jax.jit(head.apply)(params, TRUNK, (ATOMS, ATOMS + 5))
    jax.tree.map(close, found, dueling.Streams(value, (first, second)))

    grads = jax.jit(jax.grad(lambda p: head.apply(p, TRUNK, ATOMS).advantages[1].sum()))(params)
    moved = {name for name, layer in grads["params"].items() if layer["kernel"].any()}
    assert moved == {"advantage_1"}


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_a_bfloat16_head_with_hidden_layers(batch):
    head = dueling.DuelingHead((4, 1, 3), hidden=8, chained=True, dtype=jnp.bfloat16)
    params = random_params(head)
    assert params["params"]["advantage_1_hidden"]["kernel"].shape == (7 + 4, 8)
    value, advantages = jax.eval_shape(head.apply, params, np.ones((*batch, 7)), ATOMS)
    assert (value.shape, value.dtype) == ((*batch, 5), jnp.bfloat16)
    assert [x.shape for x in advantages] == [(*batch, n, 5) for n in (4, 1, 3)]


@pytest.mark.parametrize("hidden", [0, 5])
def test_the_nnx_head_computes_what_the_linen_head_does(hidden):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from cmfjax.dueling.nnx import DuelingHead

    atoms, trunk = np.linspace(-1, 1, 7, dtype=np.float32), np.eye(2, 4, dtype=np.float32)
    head = DuelingHead(4, (3, 2), 7, hidden=hidden, chained=True, rngs=nnx.Rngs(0))
    twin = dueling.DuelingHead((3, 2), hidden, chained=True)
    params = {"params": nnx.to_pure_dict(nnx.state(head))}
    with jax.numpy_rank_promotion("allow"):
        found = nnx.jit(lambda head: head(trunk, atoms))(head)
    chex.assert_trees_all_close(found, jax.jit(twin.apply)(params, trunk, atoms), atol=1e-6)
    with pytest.raises(InputError, match="atoms has shape"):
        nnx.eval_shape(lambda head: head(trunk, atoms[:5]), head)
