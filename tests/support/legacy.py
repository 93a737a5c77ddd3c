"""A file with two v1 skills, each centred on one prompt at a layer of its own."""

import numpy as np

from cmfjax import cmf
from cmfjax.model import load
from cmfjax.routing.descriptors import Descriptor
from tests.support import edits, reference, tiny

PROMPTS = ["PARCEL NORTH NORTH", "who wrote the book", "zzzz qqqq"]


def write_model(genome, path, metric, calibrated):
    file, values, skills = cmf.open(genome), tiny.random_tensors(), []
    tensors = [cmf.Tensor(name, "f32", array) for name, array in values.items()]
    for layer, name in enumerate("ab"):
        mean = reference.hidden_states(values, load(genome).frame.encode(PROMPTS[layer]))[
            layer
        ].mean(0)
        mean /= np.linalg.norm(mean) if metric == "mse_unit" else 1
        selection = Descriptor(mean, np.eye(1, tiny.HIDDEN), 0.05, 0.05).to_json(layer) | {
            "metric": metric
        }
        skills.append({"id": name, "layers": [2], "selection": selection})
        tensors.append(cmf.Tensor(f"skill.{name}.{edits.UP}", "f32", values[edits.UP] * 2))
    header = {key: file.header[key] for key in ("arch", "quant_type", "tokenizer_config")} | {
        "skills": skills
    }
    if calibrated:
        header["routing"] = {
            "temperature": 0.1,
            "novelty_theta": 0.4,
            "samples": 9,
            "target_fpr": 0.05,
        }
    cmf.write(path, header, tensors, vocab=file.vocab)
    return path
