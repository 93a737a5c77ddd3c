from pathlib import Path

import jax
import numpy as np
import pytest

from cmfjax.model import load
from cmfjax.model.packing import Example
from cmfjax.skills import activations

MAPS = Path("/proc/self/maps")


def backing_file(array):
    for line in MAPS.read_text().splitlines():
        span, *_, name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= array.unsafe_buffer_pointer() < end:
            return name
    return None


@pytest.mark.skipif(
    not MAPS.exists() or jax.default_backend() != "cpu", reason="reads a Linux CPU's mappings"
)
def test_large_activations_live_in_a_file_and_keep_their_values(genome, monkeypatch, tmp_path):
    model, examples = load(genome), [Example([3, 4, n], [5, 6]) for n in range(7, 90)]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    held = activations.freeze(model, examples, 128, 2).inputs.hidden
    monkeypatch.setattr(activations, "SPILL_BYTES", held.nbytes - 1)
    spilled = activations.freeze(model, examples, 128, 2).inputs.hidden
    assert backing_file(spilled).startswith(str(tmp_path))
    assert not backing_file(held).startswith(str(tmp_path))
    assert np.asarray(held).any()
    np.testing.assert_array_equal(spilled, held)
    assert not list(tmp_path.iterdir())
