"""A stored label head, from prompts to answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import jax
import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json
from cmfjax.cmf.encoder import ENCODER, MATRICES
from cmfjax.cmf.kinds.labels import head_shapes
from cmfjax.data.labelling import AS_JSON, Labelling
from cmfjax.data.passages import FEWEST_OF_A_LETTER, passages
from cmfjax.model.encoder.network import adapted, meaning
from cmfjax.routing.features import Features, ReadPhi
from cmfjax.routing.labels.first_head import FirstHead
from cmfjax.routing.labels.head import LabelHead, classify
from cmfjax.routing.labels.spelling import spelling_features

_RUNNERS_UP = 3


@dataclass(frozen=True)
class Choice:
    """What a label skill made of a request."""

    label: str
    """The answer. Several labels are written as the examples wrote them."""
    confidence: float
    runners_up: tuple[tuple[str, float], ...]
    similarity: float
    doubt: str | None
    """Why the skill would decline, unless it is pinned."""
    labels: tuple[str, ...] | None = None
    """One by one, if the skill gives several."""

    def to_json(self) -> Json:
        others = [{"label": label, "confidence": share} for label, share in self.runners_up]
        own = {name: getattr(self, name) for name in ("label", "confidence", "similarity")}
        listed = {} if self.labels is None else {"labels": [*self.labels]}
        return own | {"runners_up": others} | listed


def labelling_of(head: Json) -> Labelling:
    return Labelling(tuple(head["names"]), head.get("separator"))


def states_of(phi: Mapping[int, np.ndarray]) -> np.ndarray:
    """What a head reads. It has the spelling, so it needs no more of the encoder than meaning."""
    return np.concatenate([meaning(x) if layer == ENCODER else x for layer, x in phi.items()], 1)


def pick(shares: np.ndarray, several: bool) -> tuple[np.ndarray, np.ndarray]:
    """From probabilities `[N, K]`: the labels to answer with, and the chance that that is right."""
    chosen = np.arange(shares.shape[1]) == shares.argmax(1)[:, None]
    if not several:
        return chosen, shares.max(1)
    chosen |= shares > 0.5
    return chosen, np.where(chosen, shares, 1 - shares).prod(1)


class LabelSkill:
    def __init__(self, file: cmf.CmfFile, skill_id: str, features: Features) -> None:
        def tensor(name: str) -> jax.Array:
            return jax.device_put(file.dequantize(f"skill.{skill_id}.labels.{name}"))

        settings = file.skill(skill_id)["labels"]
        self.settings, self.labelling, self._tuned = settings, labelling_of(settings), None
        stored = {name: tensor(name) for name in head_shapes(settings, file.header)}
        self._several = self.labelling.separator is not None
        self.head = (
            FirstHead(**stored)
            if settings["version"] == 1
            else LabelHead(**stored, near_misses=settings["near_misses"], several=self._several)
        )
        self._asking = np.asarray(tensor("asking")) if settings.get("by_passage") else None
        if settings.get("tuning_rank"):
            reader = features.reader()
            factors = tuple(
                {m: {side: tensor(f"tuning.{n}.{m}.{side}") for side in "ab"} for m in MATRICES}
                for n in range(len(reader.encoder.blocks))
            )
            self._tuned = replace(reader, encoder=adapted(reader.encoder, factors))

    def inputs(
        self, texts: Sequence[str], phi: Mapping[int, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """What `classify` takes. `phi` is by layer, and the encoder's is -1."""
        parts = [states_of({layer: phi[layer] for layer in self.settings["state_layers"]})]
        parts += [meaning(self._tuned.read(texts))] if self._tuned else []
        spelling = spelling_features(texts, self.settings["buckets"]).toarray()
        return np.concatenate(parts, 1), spelling

    def choose(self, texts: Sequence[str], read: ReadPhi) -> list[Choice]:
        """One at a time, so that no confidence depends on how many prompts there are."""
        phi = read(texts, self.settings["state_layers"], self.settings["prefix_ids"])
        each = (
            self.inputs([text], {layer: values[row : row + 1] for layer, values in phi.items()})
            for row, text in enumerate(texts)
        )
        return [self._choice(*map(np.asarray, classify(self.head, *inputs))) for inputs in each]

    def request_within(self, text: str, read: ReadPhi) -> tuple[str, Choice] | None:
        """The part of a longer message that the head knows best, if it is sure of any.

        None too if the message opens or ends by asking for something else, such as a translation.
        """
        if self._asking is None or len(parts := passages(text)) < FEWEST_OF_A_LETTER:
            return None
        ends = [parts[0], parts[-1]]
        asks = states_of(read(ends, [ENCODER], [])) @ self._asking[:-1] + self._asking[-1] > 0
        if any(a and c.doubt for a, c in zip(asks, self.choose(ends, read), strict=True)):
            return None
        sure = self._sure_of(parts, read)
        sure |= self._sure_of([" ".join(sure)], read) if len(sure) > 1 else {}
        return max(sure.items(), key=lambda found: found[1].similarity, default=None)

    def _sure_of(self, parts: Sequence[str], read: ReadPhi) -> dict[str, Choice]:
        least, pairs = (
            self.settings["passage_similarity"],
            zip(parts, self.choose(parts, read), strict=True),
        )
        return {part: c for part, c in pairs if not c.doubt and c.similarity >= least}

    def _choice(self, shares: np.ndarray, similarity: np.ndarray) -> Choice:
        ([chosen], [confidence]), names = pick(shares, self._several), self.labelling.names
        labels = tuple(names[index] for index in np.flatnonzero(chosen))
        order = (i for i in np.argsort(-shares[0], kind="stable") if not chosen[i])
        others = tuple((names[i], float(shares[0, i])) for i in islice(order, _RUNNERS_UP))
        label, doubt = self.labelling.write(labels), None
        # Each test is written as what must hold, so that NaN fails it.
        if not confidence >= self.settings["min_confidence"]:
            rival = f"of {label}" if self._several else f"between {label} and {others[0][0]}"
            doubt = f"it is unsure {rival}"
        elif not similarity[0] >= self.settings["min_similarity"]:
            doubt = "it is far from every label"
        listed = tuple(name for name in labels if name != AS_JSON) if self._several else None
        return Choice(label, float(confidence), others, float(similarity[0]), doubt, listed)
