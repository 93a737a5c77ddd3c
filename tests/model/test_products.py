import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax.model.linear.dense import Dense
from cmfjax.model.linear.packed import Int8
from cmfjax.model.linear.streamed import Streamed, for_one_token
from cmfjax.model.settings import BF16


def random_matrix(stored):
    return jnp.asarray(np.random.default_rng(0).normal(size=(320, 256)), stored).astype("float32")


@pytest.mark.parametrize("rows", [1, 20, 100])
def test_dense_products_match_float64(rows):
    matrix, x = random_matrix("float32"), np.random.default_rng(1).normal(size=(rows, 256))
    found = Dense(matrix, transposed=False)(jnp.asarray(x), "highest")
    np.testing.assert_allclose(found, x @ np.float64(matrix).T, atol=1e-4)


@pytest.mark.parametrize(("stored", "share"), [("bfloat16", 0.5), ("float32", 1)])
def test_a_streamed_matrix_keeps_every_bit(stored, share):
    matrix, x = random_matrix(stored), np.random.default_rng(1).normal(size=(1, 1, 256))
    dense = Dense(matrix, transposed=False)
    streamed = for_one_token(dense)
    assert isinstance(streamed, Streamed)
    assert streamed.words.nbytes == share * matrix.nbytes
    assert for_one_token(dense).words is streamed.words
    np.testing.assert_array_equal(streamed.rows(jnp.arange(320)[None])[0], matrix)
    found = streamed(jnp.asarray(x), "highest")
    np.testing.assert_allclose(found, x @ np.float64(matrix).T, atol=1e-4)


def test_a_streamed_matrix_rounds_its_input_in_bf16():
    matrix, x = (
        random_matrix("bfloat16"),
        jnp.asarray(np.random.default_rng(1).normal(size=(1, 256))),
    )
    streamed = for_one_token(Dense(matrix.astype("bfloat16"), transposed=False))
    assert isinstance(streamed, Streamed)
    wanted = np.float64(x.astype("bfloat16")) @ np.float64(matrix).T
    np.testing.assert_allclose(streamed(x, BF16), wanted, atol=1e-4)


def test_a_streamed_int8_matrix_matches_float64():
    rng = np.random.default_rng(0)
    values = rng.integers(-127, 128, (320, 256), np.int8)
    rows, columns, x = (rng.random(size, np.float32) for size in (320, 256, 256))
    matrix = np.float64(values) * rows[:, None] * columns
    streamed = for_one_token(Int8(*map(jnp.asarray, (values, rows, columns))))
    assert isinstance(streamed, Streamed)
    np.testing.assert_allclose(streamed(jnp.asarray(x), "highest"), matrix @ x, atol=1e-3)
    np.testing.assert_allclose(streamed.rows(jnp.array([[7]]))[0, 0], matrix[7], rtol=1e-6)
