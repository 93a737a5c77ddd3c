"""The programs that a GPU gets, run on this machine."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.engine.generation import greedy_logits
from cmfjax.model import load
from cmfjax.model.nn.ffn import mixture
from cmfjax.trace.taps import untapped
from tests.support import reference, tiny
from tests.support.hopper import shaped_for_gpu
from tools.gpu_check.models import model_config, random_weights
from tools.gpu_check.shapes import shape

pytestmark = pytest.mark.kernels
# One block for each choice; every expert on every token; blocks of several tokens.
TOKEN_COUNTS = [1, 12, 300]


def test_a_gpus_steps_are_right_and_independent_of_neighbours(genome):
    model, rng = load(genome), np.random.default_rng(0)
    prefix, *others = (rng.integers(3, tiny.VOCAB, n).tolist() for n in [18] + [5, 20, 30] * 50)
    prompts = [*others, [*prefix, 4, 5], [*prefix, 6], prefix, prefix]
    with shaped_for_gpu():
        together = dict(greedy_logits(model, prompts, 1))
        for index in (0, 31, *range(149, 154)):
            [(_, alone)] = greedy_logits(model, [prompts[index]], 1)
            assert alone.tobytes() == together[index].tobytes()
            fed = [*prompts[index], int(alone[0].argmax())]
            expected = reference.logits(tiny.random_tensors(), fed)[-2:]
            np.testing.assert_allclose(alone, expected, atol=1e-4)


@pytest.fixture(scope="module")
def experts():
    config = model_config(shape("tiny mixture"), "f32")
    return jax.jit(partial(mixture, config, tap=untapped)), random_weights(config).layers[0].ffn


def tokens(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 64)).astype(np.float32)


def textbook(moe, x):
    gate, up, down = (m.weight for m in (moe.experts.gate, moe.experts.up, moe.experts.down))
    scores = x @ moe.router.weight.T
    shares = jax.nn.softmax(jnp.where(scores >= jnp.sort(scores)[:, -2:-1], scores, -jnp.inf))
    inner = jax.nn.silu(jnp.einsum("nh,ewh->new", x, gate)) * jnp.einsum("nh,ewh->new", x, up)
    return jnp.einsum("ne,new,ehw->nh", shares, inner, down)


def with_gradients(function, *operands):
    result, backward = jax.vjp(function, *operands)
    return jax.tree.leaves((result, backward(jnp.cos(result))))


@pytest.mark.parametrize("count", TOKEN_COUNTS)
def test_grouped_experts_and_their_gradients_match_float64(experts, count):
    run, moe = experts
    with shaped_for_gpu():
        found = jax.jit(partial(with_gradients, run))(moe, tokens(count))
    with jax.enable_x64():
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, float), (moe, tokens(count)))
        expected = jax.device_get(jax.jit(partial(with_gradients, textbook))(*wide))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("count", TOKEN_COUNTS)
def test_neither_neighbours_nor_an_idle_new_expert_change_a_tokens_bits(experts, count):
    run, moe = experts
    x, others = tokens(count), tokens(count, seed=1)
    others[-1] = x[0]
    bank = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf[:1] * jnp.nan]), moe.experts)
    # Growth widens no router's matrix, which would change its sums on some processors.
    router = jax.tree_util.Partial(
        lambda own, *given: jnp.pad(own(*given), ((0, 0), (0, 1))), moe.router
    )
    grown = replace(moe, experts=bank, router=router, admitted=jnp.arange(9) < 8)
    with shaped_for_gpu():
        expected = np.asarray(run(moe, x))
        assert np.asarray(run(moe, others))[-1].tobytes() == expected[0].tobytes()
        assert np.asarray(run(grown, x)).tobytes() == expected.tobytes()
