import shutil

import numpy as np
import pytest

from cmfjax import cmf
from cmfjax.model import load
from cmfjax.skills.lora.record import Module, append_lora_skill
from tests.support import adapters, tiny

PARTS = ("self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj")


@pytest.fixture(scope="session")
def adapted(genome, tmp_path_factory):
    """The tiny model with three LoRA skills. The last has another rank, on other matrices."""
    path = shutil.copy(genome, tmp_path_factory.mktemp("adapted") / "adapted.cmf")
    every = [f"model.layers.{layer}.{part}" for layer in range(tiny.LAYERS) for part in PARTS]
    ranks = {"a": dict.fromkeys(every, 4), "b": dict.fromkeys(every, 4), "c": {every[3]: 2}}
    for scale, (name, own) in enumerate(ranks.items(), 1):
        modules = {
            matrix: Module(np.float32(a), np.float32(b), float(scale))
            for matrix, (a, b) in adapters.random_factors(own).items()
        }
        append_lora_skill(path, name, modules, "cmf-im-v1", {})
    assert [*cmf.open(path).skills] == [*ranks]
    return path


@pytest.fixture(scope="module")
def model(genome):
    return load(genome)
