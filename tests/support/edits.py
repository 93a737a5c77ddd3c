"""Ways to change a model file in a test."""

import numpy as np

from cmfjax import cmf
from cmfjax.cmf.genome import binding
from cmfjax.cmf.hashing import hex64

UP = "model.layers.2.mlp.up_proj.weight"


def ffn_skill(path, skill_id="extra", factor=1.5):
    """The record and tensors of a skill that scales one matrix."""
    file = cmf.open(path)
    record = {
        "id": skill_id,
        "kind": "ffn_replace",
        "layers": [2],
        "overrides": [{"name": UP, "base_hash": hex64(file.tensors[UP].hash)}],
        "bound": binding(file.header),
        "state_effect": {
            "first_affected_layer": 2,
            "switch": "sequence_start",
            "state_bytes_added": 0,
        },
        "status": "quarantine",
    }
    return record, [cmf.Tensor(f"skill.{skill_id}.{UP}", "f32", file.dequantize(UP) * factor)]


def tensor_bytes(path, name):
    """A writable map of one tensor's stored bytes."""
    file = cmf.open(path)
    entry = file.tensors[name]
    return np.memmap(
        path, np.uint8, "r+", file.parts[0].envelope.data.offset + entry.offset, entry.nbytes
    )


def swap_rows(path, name):
    """A change that hash64 cannot see."""
    rows = tensor_bytes(path, name).reshape(cmf.open(path).tensors[name].shape[0], -1)
    rows[[0, 1]] = rows[[1, 0]]
    rows.flush()
