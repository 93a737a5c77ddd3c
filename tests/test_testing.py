import itertools
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cmfjax import testing, trace
from cmfjax.errors import InputError
from cmfjax.routing import Lanes
from tests.support import tiny

OWN, GENERAL = tiny.parcel(503), "Who wrote Hamlet?"


def test_backbone_unchanged(genome, taught, tmp_path):
    testing.assert_backbone_unchanged(genome, taught.path, [GENERAL])
    with pytest.raises(AssertionError, match=r"PARCEL.* went to parcels"):
        testing.assert_backbone_unchanged(genome, taught.path, [GENERAL, OWN])
    damaged, at = shutil.copy(taught.path, tmp_path / "bad.cmf"), genome.stat().st_size // 2
    np.memmap(damaged, np.uint8, "r+")[at] ^= 1
    with pytest.raises(AssertionError, match=f"first differ at byte {at}"):
        testing.assert_backbone_unchanged(genome, damaged)


def test_routes(taught):
    testing.assert_routes_to(taught.path, [OWN], "parcels")
    with pytest.raises(
        AssertionError, match=r"1 of 2 prompts.*\n  'Who wrote Hamlet\?' went to back"
    ):
        testing.assert_routes_to(taught.path, [OWN, GENERAL], "parcels")
    for prompts, target in (([], "parcels"), ([OWN], "parcel")):
        with pytest.raises(InputError):
            testing.assert_routes_to(taught.path, prompts, target)


def test_deterministic():
    step, calls = jax.jit(lambda x: {"a": x, "b": x + 1}, donate_argnums=0), itertools.count()
    testing.assert_deterministic(step, jnp.ones(2))
    with pytest.raises(AssertionError, match=r"run 3 differs from run 1 in 1 of 2 leaves: b$"):
        testing.assert_deterministic(lambda x: {"a": x, "b": next(calls) // 2}, jnp.ones(2))


def test_traces_agree():
    a, b = (trace.Capture(calls={(1, "x"): [np.float32([[0, last]])]}) for last in (1, 1.5))
    testing.assert_traces_agree(a, b, atol=0.5)
    with pytest.raises(AssertionError, match=r"layer 1, x \(different\).*\[0, 1\], 1 and 1.5"):
        testing.assert_traces_agree(a, b)


def test_a_lane_that_differs_though_the_bytes_do_not(genome, taught, monkeypatch):
    honest = Lanes.lane

    def lane(self, skill=None):
        model = honest(self, skill)
        gain = np.float32(1.001 if self.file.path == taught.path else 1)
        weights = replace(model.weights, final_norm=gain * model.weights.final_norm)
        return replace(model, weights=weights)

    monkeypatch.setattr(Lanes, "lane", lane)
    with pytest.raises(AssertionError, match=r"1 of 1 prompts differ.*Hamlet.*at final_norm"):
        testing.assert_backbone_unchanged(genome, taught.path, [GENERAL])
