"""G2 runs both files as they are loaded, and holds what they have in common once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.data import Row
from cmfjax.gates.gate import Sample, Trial, gate_lanes
from cmfjax.gates.table import G2
from cmfjax.model import convert
from cmfjax.model.linear.dense import Dense
from cmfjax.model.sharing import keep_once
from tests.support import tiny


def run_g2(reference, candidate):
    """The verdict, and the shapes of the matrices that the two backbones do not share."""
    prompts = Sample(gate_lanes(candidate), [Row("Who wrote Hamlet?")])
    trial = Trial(prompts, prompts, "", gate_lanes(reference))
    passed = G2.run(trial).passed
    sides = (jax.tree.leaves(lanes.lane().weights) for lanes in (trial.reference, trial.candidate))
    return passed, [a.shape for a, b in zip(*sides, strict=True) if a.ndim > 1 and a is not b]


def test_two_files_with_one_backbone_hold_it_once(genome, genome_copy):
    assert run_g2(genome, genome_copy) == (True, [])


def test_a_matrix_that_differs_in_its_last_bits_is_run_and_fails_the_gate(genome, tmp_path):
    tensors = tiny.random_tensors()
    tensors["lm_head.weight"] = np.nextafter(tensors["lm_head.weight"], 9)
    convert(tiny.write_checkpoint(tmp_path / "other", tensors=tensors), tmp_path / "b.cmf", "f32")
    assert run_g2(genome, tmp_path / "b.cmf") == (False, [(tiny.VOCAB, tiny.HIDDEN)])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_only_the_same_bits_in_the_same_form_are_shared(dtype):
    def matrix(zero=0.0, transposed=True):
        return Dense(jnp.array([[zero, np.nan], [1, 2]], dtype), transposed)

    pool = {"w": matrix()}
    assert keep_once(pool, "w", matrix()) is pool["w"]
    for other in (matrix(-0.0), matrix(transposed=False)):
        assert keep_once(pool, "w", other) is other
