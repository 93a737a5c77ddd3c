"""The product's programs, compiled for an H100 with the command line's settings. None is run."""

import re
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.cli.runtime import GPU_FLAGS
from cmfjax.engine import Shapes, programs
from cmfjax.engine.scheduler import Plan
from cmfjax.engine.state import empty_state
from cmfjax.engine.step import lay_out
from cmfjax.kernels.dispatch import stand_in
from cmfjax.model import Model
from cmfjax.skills import activations
from cmfjax.skills.tuning import training
from cmfjax.skills.tuning.step import train_step
from cmfjax.training import Guard
from tests.support.hopper import compile_for_h100, require_compiler, shaped_for_gpu
from tools.gpu_check.models import model_config, random_weights
from tools.gpu_check.shapes import Work, shape
from tools.gpu_check.speed import lora_lesson

pytestmark = pytest.mark.kernels
LIMIT, WEIGHTS_OF_8B = 60e9, 2 * 8.19e9
# Machine code is most of the compiler's time, and is made after all that these tests look at.
OPTIONS = GPU_FLAGS | {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
compiled = partial(compile_for_h100, options=OPTIONS)


@pytest.fixture(autouse=True)
def for_gpu():
    require_compiler()
    with shaped_for_gpu():
        yield


def unknown_loops(program):
    """The GPU waits for its host at every turn of these."""
    loops = [line for line in program.as_text().splitlines() if " while(" in line]
    return sum("known_trip_count" not in line for line in loops)


def product_operands(program):
    """The dtypes that matrix products take, whether cuBLAS or XLA's own code runs them."""
    text = program.as_text()
    dtypes = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    products = re.findall(r" dot\((%\S+), (%[^\s,)]+)", text)
    products += re.findall(r' custom-call\((%\S+), (%[^\s,)]+).*target="__cublas', text)
    return {dtypes[name] for operands in products for name in operands}


def peak_bytes(program):
    sizes = program.memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + results


def weightless(name, layers=None, precision="bf16"):
    config = model_config(shape(name, layers), precision)
    return Model(config, jax.eval_shape(partial(random_weights, config)), None)


def layer_program(model, decodes, rows=None, impl="pallas"):
    """One layer of a step, on a pool of 65,536 tokens."""
    config, shapes = replace(model.config, kernels=impl), Shapes.of(2048, rows)
    state = jax.eval_shape(partial(empty_state, config, shapes, 4096, config.kinds[:1]))
    step = lay_out(Plan(decodes, ()), shapes, [])
    hidden, flow, _ = programs.begin.eval_shape(config, model.weights.embedding, state.tokens, step)

    def run(layer, pool, hidden, flow):
        kind = config.kinds[0]
        return programs.run_layer(config, kind, layer, (), pool, hidden, flow, 0)

    with stand_in("lower"):
        return compiled(run, model.weights.layers[0], state.layers[0], hidden, flow, donated=1)


def step_program(name, layers=None, **changes):
    """The step that `tools.gpu_check` times: rank 16 in every layer, on 8 rows of 256 tokens."""
    model = weightless(name, layers)
    examples, recipe = lora_lesson(shape(name, layers), Work())
    recipe, width = replace(recipe, **changes), model.config.hidden

    def frozen_layers(model, prompts, layers):
        return enumerate({layers[0]: np.zeros((len(ids), width))} for ids in prompts)

    def backbone_output(model, first, rows):
        return jax.ShapeDtypeStruct((*rows.labels.shape, width), np.float32)

    with (
        mock.patch.object(activations, "read", frozen_layers),
        mock.patch.object(training, "backbone_output", backbone_output),
    ):
        lesson, guard = training.prepare(model, examples, examples, examples[:4], recipe)
    start = partial(recipe.form.initial, model.config, layers=recipe.layers, seed=0)
    state = jax.eval_shape(Guard.init, guard, jax.eval_shape(start, model.weights))
    return compiled(train_step, lesson, guard, state, donated=2)


def test_a_planted_loop_float32_product_and_large_array_are_seen():
    def faulty(x, turns):
        return jax.lax.fori_loop(0, turns, lambda _, y: jnp.tanh(y @ y), x @ x.T)[0]

    program = compiled(faulty, jax.ShapeDtypeStruct((2**17, 64), np.float32), np.int32(1))
    assert (unknown_loops(program), product_operands(program)) == (1, {"f32"})
    assert peak_bytes(program) > LIMIT


@pytest.mark.parametrize("name", ["8B", "30B-A3B"])
def test_a_step_has_bf16_products_no_loop_and_no_copy_of_its_pages(name):
    model = weightless(name, layers=1)
    steps = [layer_program(model, *kind) for kind in ([False], [True], [True, 1])]
    assert [*map(unknown_loops, steps)] == [0, 0, 0]
    assert set().union(*map(product_operands, steps)) == {"bf16"}
    pool = 65536 * 2 * model.config.kv_heads * model.config.head_dim * 2
    for program in steps:
        assert program.memory_analysis().alias_size_in_bytes >= pool
        assert not re.search(r"u16\[4096,\S+ (copy|transpose)\(", program.as_text())


def test_the_reference_loops_only_over_blocks():
    assert unknown_loops(layer_program(weightless("8B", layers=1), True, impl="xla")) == 1


def test_a_guarded_lora_step_at_8b_fits():
    program = step_program("8B")
    print(f"A guarded LoRA step at 8B shape: {peak_bytes(program) / 1e9:.1f} GB")
    assert WEIGHTS_OF_8B < peak_bytes(program) < LIMIT
    # Both are the guard's conditions, of at most one turn. A layer's loop would come 36 times.
    assert (unknown_loops(program), product_operands(program)) == (2, {"bf16"})


def test_a_step_never_holds_all_the_logits():
    program = step_program("0.6B", layers=1, retention_weight=1.0, retention_batch_size=8)
    work, vocab = Work(), shape("0.6B")["vocab_size"]
    rows = re.findall(rf"= f32\[([\d,]+),{vocab}\]", program.as_text())
    most = max(np.prod([*map(int, sizes.split(","))]) for sizes in rows)
    assert most < work.batch * work.example_tokens // 2
