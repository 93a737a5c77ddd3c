"""Where φ comes from: the file's encoder, or layers of its backbone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from cmfjax import cmf
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.encoder import ENCODER
from cmfjax.data.values import MAX_CHARACTERS
from cmfjax.errors import InputError
from cmfjax.model import Model
from cmfjax.model.encoder.reading import Reader
from cmfjax.model.encoder.stored import StoredEncoder
from cmfjax.routing.phi import compute_phi

Phi = Mapping[int, np.ndarray]
ReadPhi = Callable[[Sequence[str], Sequence[int], Sequence[int]], Phi]
"""From texts, layers and prefix ids to φ at each layer."""


@dataclass(frozen=True)
class Features:
    """Each source is loaded only when it is read. `layers` are the backbone's, or `[ENCODER]`."""

    backbone: Callable[[], Model]
    reader: Callable[[], Reader]

    @classmethod
    def of(cls, file: cmf.CmfFile, backbone: Callable[[], Model], bulk: bool = False) -> "Features":
        return cls(backbone, cache(lambda: Reader.of(StoredEncoder.of(file), bulk=bulk)))

    def read(
        self,
        texts: Sequence[str],
        layers: Sequence[int],
        prefix_ids: Sequence[int],
        progress: Progress = silent,
    ) -> dict[int, np.ndarray]:
        if ENCODER not in layers:
            return compute_phi(self.backbone(), texts, layers, prefix_ids, progress)
        if (longest := max(map(len, texts), default=0)) > MAX_CHARACTERS:
            raise InputError(f"a message has {longest} characters; the limit is {MAX_CHARACTERS}")
        return {ENCODER: self.reader().read(texts, progress)}

    def can_read(self, text: str, layers: Sequence[int], prefix_ids: Sequence[int]) -> bool:
        if ENCODER in layers:
            return len(text) <= MAX_CHARACTERS
        model = self.backbone()
        return len(prefix_ids) + len(model.frame.encode_plain(text)) < model.config.max_positions


class Readings:
    """A `ReadPhi` for one batch of requests, which runs no text twice.

    A pass of the backbone under `prefix_ids` also keeps the layers in `also`.
    """

    def __init__(
        self,
        features: Features,
        progress: Progress,
        also: Collection[int],
        prefix_ids: Sequence[int],
    ) -> None:
        self._features, self._progress, self._also = features, progress, {(*prefix_ids,): also}
        self._known: dict[tuple[tuple[int, ...], int], dict[str, np.ndarray]] = {}

    def __call__(self, texts: Sequence[str], layers: Sequence[int], prefix: Sequence[int]) -> Phi:
        def known(layer: int) -> dict[str, np.ndarray]:
            return self._known.setdefault(((*prefix,), layer), {})

        if new := [t for t in dict.fromkeys(texts) if any(t not in known(n) for n in layers)]:
            also = () if ENCODER in layers else self._also.get((*prefix,), ())
            # Only the batch itself is worth a bar, and not what is read for it afterwards.
            progress, self._progress = self._progress, silent
            found = self._features.read(new, sorted({*layers, *also}), prefix, progress)
            for layer, phi in found.items():
                known(layer).update(zip(new, phi, strict=True))
        return {layer: np.stack([known(layer)[text] for text in texts]) for layer in layers}
