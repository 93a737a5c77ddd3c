"""A stored label head, from prompts to answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.cmf.kinds.labels import tensor_shapes
from cmfjax.routing.labels.head import LabelHead, classify
from cmfjax.routing.labels.spelling import spelling_features

_BATCH, _RUNNERS_UP = 8, 3


@dataclass(frozen=True)
class Choice:
    """What a label skill made of a request."""

    label: str
    confidence: float
    runners_up: tuple[tuple[str, float], ...]
    similarity: float
    doubt: str | None
    """Why the skill would decline, unless it is pinned."""

    def to_json(self) -> Json:
        others = [{"label": label, "confidence": share} for label, share in self.runners_up]
        own = {name: getattr(self, name) for name in ("label", "confidence", "similarity")}
        return own | {"runners_up": others}


class LabelSkill:
    def __init__(self, file: cmf.CmfFile, skill_id: str) -> None:
        self.settings: Json = file.skill(skill_id)["labels"]
        names = tensor_shapes(self.settings, file.header["arch"]["hidden_size"])
        stored = {name: file.dequantize(f"skill.{skill_id}.labels.{name}") for name in names}
        self.head = LabelHead(**{name: jnp.asarray(values) for name, values in stored.items()})

    def inputs(
        self, texts: Sequence[str], phi: Mapping[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        states = np.concatenate([phi[layer] for layer in self.settings["state_layers"]], 1)
        return states, spelling_features(texts, self.settings["buckets"]).toarray()

    def choose(self, texts: Sequence[str], phi: Mapping[int, np.ndarray]) -> list[Choice]:
        """Batches have one size, so that no confidence depends on how many prompts there are."""
        choices = []
        for start in range(0, len(texts), _BATCH):
            rows = slice(start, start + _BATCH)
            count = len(texts[rows])
            inputs = self.inputs(
                texts[rows], {layer: values[rows] for layer, values in phi.items()}
            )
            found = classify(self.head, *(np.pad(x, ((0, _BATCH - count), (0, 0))) for x in inputs))
            choices += [*map(self._choice, *(np.asarray(x)[:count] for x in found))]
        return choices

    def _choice(self, shares: np.ndarray, similarity: np.ndarray) -> Choice:
        order = np.argsort(-shares, kind="stable")[: 1 + _RUNNERS_UP]
        (label, confidence), *others = (
            (self.settings["names"][i], float(shares[i])) for i in order
        )
        doubt = None
        # Each test is written as what must hold, so that NaN fails it.
        if not confidence >= self.settings["min_confidence"]:
            doubt = f"it is unsure between {label} and {others[0][0]}"
        elif not similarity >= self.settings["min_similarity"]:
            doubt = "it is far from every label"
        return Choice(label, confidence, tuple(others), float(similarity), doubt)
