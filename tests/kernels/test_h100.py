"""The product's programs, compiled for an H100 with the command line's settings. None is run."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.cli.runtime import GPU_FLAGS
from cmfjax.model import Model
from cmfjax.model.decode import generation, paths
from cmfjax.model.decode.loop import begin, decode, row_keys
from cmfjax.model.decode.sampling import GREEDY
from cmfjax.model.nn.forward import readout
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


def prefill_program(model, length):
    """A batch of prompts through the layers, and into the cache of a decoding batch."""
    [batch] = paths.batches(model.config, {0: [3] * length})

    def run(weights, rows, cache, last_hidden, count):
        own, group = (
            replace(batch, rows=rows),
            generation.Group(model.config.layout, [], cache, last_hidden),
        )
        output = generation.prefill(replace(model, weights=weights), own, keep=rows.members[:, -1])
        group.copy_in(own, output, 0, 0, count)
        return group.cache, output.cache, readout(model.config, weights, group.last_hidden)

    held = empty_group(model, length)
    return compiled(run, model.weights, batch.rows, *held, np.int32(1), donated=2)


def empty_group(model, length, path="batched"):
    def arrays():
        capacity = paths.cache_capacity(length, 5)
        group = generation.Group.empty(model, paths.decode_rows(capacity, 5, path), capacity)
        return group.cache, group.last_hidden

    return jax.eval_shape(arrays)


def decode_program(model, length, path="batched"):
    stops = np.int32([2])

    def start(cache, last_hidden):
        lengths = jnp.ones(len(last_hidden), jnp.int32)
        logits = jnp.zeros((len(lengths), model.config.vocab))
        return begin(
            GREEDY, cache, lengths, logits, row_keys(None, lengths), stops, lengths[:, None]
        )

    state = jax.eval_shape(start, *empty_group(model, length, path))
    run = partial(decode, model.config, GREEDY)
    return compiled(run, model.weights, state, np.int32(1), stops, donated=1)


def step_program(name, layers=None, **changes):
    """The step that `tools.gpu_check` times: rank 16 in every layer, on 8 rows of 256 tokens."""
    model = weightless(name, layers)
    examples, recipe = lora_lesson(shape(name, layers), Work())
    recipe, width = replace(recipe, **changes), model.config.hidden

    def frozen_layers(model, batch, layers):
        return SimpleNamespace(hidden=np.zeros((*batch.tokens.shape, width), np.float32))

    def backbone_output(model, first, rows):
        return jax.ShapeDtypeStruct((*rows.labels.shape, width), np.float32)

    with (
        mock.patch.object(activations, "prefill", frozen_layers),
        mock.patch.object(training, "backbone_output", backbone_output),
    ):
        lesson, guard = training.prepare(model, examples, examples, examples[:4], recipe)
    start = partial(recipe.method.initial, model.config, layers=recipe.layers, seed=0)
    state = jax.eval_shape(Guard.init, guard, jax.eval_shape(start, model.weights))
    return compiled(train_step, lesson, guard, state, donated=2)


def test_a_planted_loop_float32_product_and_large_array_are_seen():
    def faulty(x, turns):
        return jax.lax.fori_loop(0, turns, lambda _, y: jnp.tanh(y @ y), x @ x.T)[0]

    program = compiled(faulty, jax.ShapeDtypeStruct((2**17, 64), np.float32), np.int32(1))
    assert (unknown_loops(program), product_operands(program)) == (1, {"f32"})
    assert peak_bytes(program) > LIMIT


def test_a_mixture_has_bf16_products_and_no_loop_inside_a_layer():
    model = weightless("30B-A3B", layers=1)
    programs = (
        prefill_program(model, 20),
        *(decode_program(model, 20, p) for p in ("batched", "single")),
    )
    assert [*map(unknown_loops, programs)] == [0, 1, 1]  # the one goes over the new tokens
    assert set().union(*map(product_operands, programs)) == {"bf16"}


def test_g2_at_8b_fits():
    """G2 prefills and decodes with one copy of the weights, as `test_one_backbone` shows."""
    model = weightless("8B")
    # Prompts that share a prefill, and one that has its own.
    prefills, decoding = [prefill_program(model, n) for n in (20, 2000)], decode_program(model, 20)
    assert [*map(unknown_loops, (*prefills, decoding))] == [0, 0, 1]
    assert set().union(*map(product_operands, (*prefills, decoding))) == {"bf16"}
    # As if all three ran at once, since a batch that is part full waits while others run.
    peak = WEIGHTS_OF_8B + sum(peak_bytes(p) - WEIGHTS_OF_8B for p in (*prefills, decoding))
    print(f"G2 at 8B shape: at most {peak / 1e9:.1f} GB")
    assert WEIGHTS_OF_8B < peak < LIMIT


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
