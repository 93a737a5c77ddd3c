"""Remembering φ, which depends only on its source, the arithmetic and the prompt.

Only fitting reads this. Gates and audits always compute φ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from cmfjax._io.caching import open_cache
from cmfjax._io.files import sha256_json
from cmfjax._io.progress import Progress, silent
from cmfjax.cmf.encoder import ENCODER
from cmfjax.engine.paths import describe_path
from cmfjax.routing.features import Features


@dataclass(frozen=True)
class CachedFeatures(Features):
    folder: Path
    backbone_digest: str
    encoder_digest: str | None = None
    also: Sequence[int] = ()
    """Layers to keep whenever the backbone runs, since a later stage will ask for them."""

    def read(
        self,
        texts: Sequence[str],
        layers: Sequence[int],
        prefix_ids: Sequence[int],
        progress: Progress = silent,
    ) -> dict[int, np.ndarray]:
        if ENCODER in layers:
            encoder = self.reader().encoder
            every, width = [ENCODER], 2 * encoder.words.shape[1]
            source: list = [self.encoder_digest, encoder.precision, jax.default_backend()]
        else:
            config = self.backbone().config
            every, width = sorted({*layers, *self.also}), config.hidden
            source = [self.backbone_digest, describe_path(config), [*prefix_ids]]
        context = sha256_json(source)
        keys = [sha256_json([context, text]) for text in texts]
        with open_cache(self.folder) as cache:
            stored = {n: [cache.get(f"{key}:{n}") for key in keys] for n in layers}
            missing = [i for i in range(len(texts)) if any(stored[n][i] is None for n in layers)]
            found = super().read([texts[i] for i in missing], every, prefix_ids, progress)
            with cache.transact():
                for layer, phi in found.items():
                    for index, row in zip(missing, phi, strict=True):
                        cache.set(f"{keys[index]}:{layer}", row.tobytes())
                        if layer in stored:
                            stored[layer][index] = row.tobytes()
        shape = (len(texts), width)
        return {n: np.frombuffer(b"".join(stored[n]), np.float32).reshape(shape) for n in layers}
