"""The kernels where the product calls them."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import dueling, kernels
from cmfjax.engine.paths import describe_path
from cmfjax.kernels.dispatch import stand_in
from cmfjax.model import bf16_compute, convert, forward, generate, generate_padded, load
from cmfjax.model.packing import Example
from cmfjax.routing.decision import Router, decide
from cmfjax.routing.descriptors import Descriptor
from cmfjax.skills.ffn.record import initial_params
from cmfjax.skills.tuning.step import train_step
from cmfjax.skills.tuning.training import Recipe, prepare, train_skill
from cmfjax.training import Bounds
from tests.support import tiny
from tests.support.hopper import kernels_in, lowered_for_cuda, shaped_for_gpu

RECIPE = Recipe(range(2, 3), 12, 1e-2, 4, 2, 0.1, Bounds(-1, 100), 4, 0)
EXAMPLES = [Example([3, 4, n], [7, 2]) for n in range(10, 14)]
OTHERS = [Example([9, n], [5, 6]) for n in range(20, 22)]


def kernels_called(program):
    """Which kernels are in the CUDA program when they are asked for. By default there is none.

    `program()` gives a function and its arguments, as a model keeps the choice made at loading.
    """
    assert not kernels_in(*program())
    with kernels.use("pallas"), stand_in("lower"):
        calls = kernels_in(*program())
    return {re.search(r"\\00_(\w+)_mosaic_gpu\\00", call)[1] for call in calls}


@pytest.mark.kernels
def test_the_guarded_step_lowers_for_cuda(genome):
    model = load(genome)
    lesson, guard = prepare(model, EXAMPLES, OTHERS, OTHERS, RECIPE)
    state = jax.eval_shape(guard.init, initial_params(model.config, model.weights, RECIPE.layers))

    def program():
        return train_step, replace(lesson, config=load(genome).config), guard, state

    assert kernels_called(program) == {
        "compare_tile", "normalise_tile", "cross_entropy_gradient_tile", "kl_tile",
        "kl_gradient_tile",
    }  # fmt: skip


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("quant", "kernel"), [("q8_row", "multiply_int8"), ("q4_block", "multiply_int4")]
)
def test_the_decoder_lowers_for_cuda(quant, kernel, tmp_path):
    # Twice as wide as the usual tiny model, since the kernels need 128 rows or columns.
    doubled = {
        name: np.tile(x, [2 if size != tiny.VOCAB else 1 for size in x.shape])
        for name, x in tiny.random_tensors().items()
    }
    sizes = {"hidden_size": 2 * tiny.HIDDEN, "intermediate_size": 2 * tiny.WIDTH}
    convert(tiny.write_checkpoint(tmp_path / "wide", sizes, doubled), tmp_path / "m.cmf", quant)
    tokens = jnp.ones((1, 3), int)

    def program():
        model = load(tmp_path / "m.cmf", packed=True)
        return partial(generate_padded, max_tokens=8), model, tokens, tokens > 0

    assert kernel in kernels_called(program)


@pytest.mark.kernels
def test_the_router_and_the_dueling_head_lower_for_cuda():
    classes = [Descriptor(np.ones(8) * n, np.eye(8)[:2], 0, 1) for n in range(2)]
    router = Router.build(classes, [False, True], 0, 1, 1)
    assert kernels_called(lambda: (decide, router, np.ones((4, 8)))) == {"reconstruct"}

    def total(value, advantage):
        return dueling.expected_q(value, [advantage], np.arange(3.0))[0].sum()

    called = kernels_called(lambda: (jax.grad(total), np.ones((2, 3)), np.ones((2, 2, 3))))
    assert called == {"expect_q", "expect_q_gradient"}


def test_the_fingerprint_changes_with_the_kernels_that_the_forward_runs(genome):
    def fingerprint(impl, **options):
        with stand_in("lower"), kernels.use(impl):
            return describe_path(load(genome, **options).config)["fingerprint"]

    plain = fingerprint("xla")
    assert fingerprint("pallas") != plain
    assert fingerprint("auto", packed=True) == fingerprint("xla", packed=True)
    assert fingerprint("pallas", packed=True) != fingerprint("xla", packed=True)
    with bf16_compute():
        assert len({plain, fingerprint("xla"), fingerprint("pallas")}) == 3


def test_bf16_logits_are_float32_and_near_the_exact_ones(genome):
    with bf16_compute():
        rounded = load(genome)
    tokens = jnp.arange(16).reshape(2, 8)
    exact, near = (forward(m.config, m.weights, tokens) for m in (load(genome), rounded))
    assert near.dtype == jnp.float32
    assert 2**-12 < jnp.linalg.norm(near - exact) / jnp.linalg.norm(exact) < 2**-6


@pytest.mark.kernels
def test_a_skill_is_learned_and_run_in_bf16(genome):
    with bf16_compute():
        model = load(genome)
    losses = train_skill(model, EXAMPLES, OTHERS, OTHERS, RECIPE).log["curves"]["task_loss"]
    assert losses[-1] < losses[0] / 10
    prompts = [example.prompt for example in EXAMPLES + OTHERS]
    assert generate(model, prompts, 3)[-1:] == generate(model, prompts[-1:], 3)


@pytest.mark.kernels
def test_bf16_attention_and_its_gradient_lower_to_cudnn(genome, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)  # it would ask the library
    with bf16_compute():
        model = load(genome)

    def lowered(impl):
        config = replace(model.config, kernels=impl)
        gradient = jax.grad(lambda weights, tokens: forward(config, weights, tokens).sum())
        with shaped_for_gpu():
            return lowered_for_cuda(gradient, model.weights, jnp.zeros((2, 8), int))

    assert "fmha" not in lowered("auto")
    assert "fmhaScaleBiasSoftmaxBackward" in lowered("pallas")
