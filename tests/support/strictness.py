"""Import `strict_dtypes` into a test module, and every test there forbids implicit promotion."""

import jax
import pytest


@pytest.fixture(autouse=True)
def strict_dtypes():
    with jax.numpy_dtype_promotion("strict"):
        yield
