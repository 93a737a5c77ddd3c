import threading
from functools import partial

import jax
import numpy as np
import pytest

from cmfjax import kernels
from cmfjax._numeric.streams import STREAMS, overlapped
from cmfjax.engine import reading
from cmfjax.model import load
from cmfjax.trace import taps
from tests.support import tiny

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU overlaps work")


def test_two_items_run_at_once_and_keep_their_order():
    together = threading.Barrier(2, timeout=60)

    def meet(item):
        together.wait()
        return -item

    assert list(overlapped(meet, range(6))) == [0, -1, -2, -3, -4, -5]


def test_only_a_few_items_are_read_ahead():
    items = iter(range(100))
    assert next(overlapped(abs, items)) == 0
    assert next(items) == STREAMS + 1


def test_an_error_reaches_the_caller_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(overlapped(lambda item: 1 / item, [2, 1, 0, 1, 2, 3]))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "setting",
    [partial(jax.default_matmul_precision, "bfloat16"), partial(kernels.use, "xla"), taps.capture],
)
def test_work_stays_in_a_thread_that_has_settings_of_its_own(setting):
    with setting():
        threads = set(overlapped(lambda _: threading.get_ident(), range(4)))
    assert threads == {threading.get_ident()}


def test_overlapping_changes_no_bit_of_any_state(genome, monkeypatch):
    model, rng = load(genome), np.random.default_rng(0)
    prompts = [rng.integers(3, tiny.VOCAB, n).tolist() for n in rng.integers(2, 80, 300)]

    def states():
        return {i: found[2].tobytes() for i, found in reading.read(model, prompts, [2])}

    two_at_once = states()
    monkeypatch.setattr(reading, "overlapped", map)
    assert len(two_at_once) == len(prompts)
    assert two_at_once == states()
