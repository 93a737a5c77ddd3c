import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import log_softmax

from cmfjax.kernels.linear_entropy import linear_cross_entropy, linear_kl_divergence
from cmfjax.model.linear.dense import Dense
from cmfjax.model.settings import BF16

VOCAB, WIDTH = 200, 16
rng = np.random.default_rng(0)
MATRIX = rng.normal(0, 0.5, (VOCAB, WIDTH)).astype(jnp.bfloat16)
TARGET, HIDDEN = rng.normal(size=(2, 1, 5, WIDTH)).astype(jnp.bfloat16).astype(np.float32)
LABELS, WEIGHTS = rng.integers(VOCAB, size=(1, 5)), rng.uniform(1, 2, (1, 5)).astype(np.float32)


def losses(kind, precision, matrix, hidden, labels=LABELS, target=TARGET, **options):
    head = Partial(lambda matrix, x: Dense(matrix, transposed=False)(x, precision), matrix)
    if kind == "kl":
        return linear_kl_divergence(head, target, hidden, **options)
    return linear_cross_entropy(head, hidden, labels, **options)


def closed_form(kind):
    matrix = MATRIX.astype(float)
    own, theirs = (log_softmax(x.astype(float) @ matrix.T, -1) for x in (HIDDEN, TARGET))
    wanted = np.exp(theirs) if kind == "kl" else np.eye(VOCAB)[LABELS]
    values = (wanted * (theirs * (kind == "kl") - own)).sum(-1)
    slopes = (np.exp(own) - wanted) * WEIGHTS[..., None]
    return values, slopes @ matrix, slopes[0].T @ HIDDEN[0]


@pytest.mark.parametrize("kind", ["cross-entropy", "kl"])
@pytest.mark.parametrize(("precision", "rows"), [("highest", 100), ("highest", 4), (BF16, 4)])
def test_losses_and_gradients_match_the_closed_form(kind, precision, rows):
    function = partial(losses, kind, precision, most_logits=rows * VOCAB)

    @jax.jit
    def run(matrix, hidden):
        values, backward = jax.vjp(function, matrix, hidden)
        return function(matrix, hidden), values, *backward(jnp.asarray(WEIGHTS))

    plain, values, of_matrix, of_hidden = jax.device_get(run(MATRIX, HIDDEN))
    expected, gradient, matrix_gradient = closed_form(kind)
    np.testing.assert_allclose([plain, values], [expected] * 2, rtol=1e-5)
    np.testing.assert_allclose(of_hidden, gradient, atol=0.03 if precision == BF16 else 1e-5)
    np.testing.assert_allclose(of_matrix.astype(float), matrix_gradient, atol=0.04)  # held in bf16


@pytest.mark.parametrize("kind", ["cross-entropy", "kl"])
def test_a_gradient_holds_only_one_chunk_of_logits(kind):
    rows, vocab = 8192, 4000

    def held(most_rows):
        def total(hidden, matrix, labels):
            options = {"most_logits": most_rows * vocab}
            return losses(kind, "highest", matrix, hidden, labels, hidden[::-1], **options).sum()

        operands = np.ones((rows, WIDTH)), np.ones((vocab, WIDTH)), np.ones(rows, int)
        program = jax.jit(jax.grad(total)).lower(*operands).as_text()
        shapes = re.findall(r"tensor<([\dx]+)xf32>", program)
        return max(math.prod(map(int, shape.split("x"))) for shape in shapes) // vocab

    assert held(256) == (128 if kind == "kl" else 256)
    assert held(2 * rows) == rows
