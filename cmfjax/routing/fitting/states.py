"""Remembering φ, which depends only on its source, the arithmetic and the prompt.

Only fitting reads this. Gates and audits always compute φ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from cmfjax._io import caching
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
        names = [f"{key}:{n}" for n in layers for key in keys]
        stored = {k: v for k, v in zip(names, caching.recall(self.folder, names), strict=True) if v}
        missing = [i for i, k in enumerate(keys) if any(f"{k}:{n}" not in stored for n in layers)]
        found = super().read([texts[i] for i in missing], every, prefix_ids, progress)
        new = {
            f"{keys[index]}:{layer}": row.tobytes()
            for layer, phi in found.items()
            for index, row in zip(missing, phi, strict=True)
        }
        caching.keep(self.folder, new)
        stored |= new
        joined = {n: b"".join(stored[f"{key}:{n}"] for key in keys) for n in layers}
        return {n: np.frombuffer(joined[n], np.float32).reshape(len(texts), width) for n in layers}
