"""The bfloat16 product under JAX's transformations, against the same sums in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.model.linear.dense import Dense
from cmfjax.model.linear.narrow import has_bf16_units
from cmfjax.model.settings import BF16


def whole_numbers(seed, *shape):
    """Small enough that bfloat16 holds them, and every product below, exactly."""
    return jnp.asarray(np.random.default_rng(seed).integers(-1, 2, shape), jnp.float32)


def squared(product):
    return lambda x, w: jnp.square(product(x, w)).sum()


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x[::-1], w[::-1])),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "hessian": lambda f: jax.hessian(squared(f), (0, 1)),
    "remat": lambda f: jax.grad(jax.checkpoint(squared(f)), (0, 1)),
    "vmap of grad": lambda f: (
        lambda x, w: jax.vmap(jax.grad(squared(f), (0, 1)), (1, 2))(
            jnp.stack([x, -x[::-1]], 1), jnp.stack([w, w[::-1]], 2)
        )
    ),
}


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_equal_those_of_a_plain_product(name, transposed):
    x, w = whole_numbers(0, 3, 5), whole_numbers(1, *((5, 4) if transposed else (4, 5)))
    found = TRANSFORMS[name](lambda x, w: Dense(w, transposed)(x, BF16))
    wanted = TRANSFORMS[name](lambda x, w: x @ (w if transposed else w.T))(x, w)
    for run in (found, jax.jit(found)):
        jax.tree.map(np.testing.assert_array_equal, run(x, w), wanted)


def test_the_backward_pass_multiplies_bfloat16_too():
    gradient = jax.jit(jax.grad(squared(lambda x, w: Dense(w)(x, BF16)), (0, 1)))
    program = gradient.lower(whole_numbers(0, 3, 5), whole_numbers(1, 5, 4)).as_text()
    operands = [line.split(" : ")[-1] for line in program.splitlines() if "dot_general" in line]
    assert [types.count("xbf16>") for types in operands] == [2, 2, 2]


@pytest.mark.skipif(not has_bf16_units(), reason="other processors must widen the weights")
@pytest.mark.parametrize("rows", [16, 64, 128])
def test_a_step_does_not_widen_the_weights(rows):
    matrix, x = Dense(jnp.ones((192, 96), jnp.bfloat16), transposed=False), jnp.ones((rows, 96))
    program = jax.jit(Dense.__call__, static_argnums=2).lower(matrix, x, BF16).compile().as_text()
    assert "bf16[192,96]" in program and "f32[192,96]" not in program
