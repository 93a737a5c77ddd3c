"""Remembering φ, which depends only on the backbone, its forward path and the prompt.

Only fitting reads this. Gates and audits always compute φ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cmfjax._io.caching import open_cache
from cmfjax._io.files import sha256_json
from cmfjax._io.progress import Progress, silent
from cmfjax.engine.paths import describe_path
from cmfjax.model import Model
from cmfjax.routing.phi import compute_phi


@dataclass(frozen=True)
class StateCache:
    folder: Path
    backbone_digest: str
    also: Sequence[int] = ()
    """Layers to keep whenever a prompt is run, since a later stage will ask for them."""

    def compute_phi(
        self,
        backbone: Model,
        texts: Sequence[str],
        layers: Sequence[int],
        prefix_ids: Sequence[int],
        progress: Progress = silent,
    ) -> dict[int, np.ndarray]:
        every = sorted({*layers, *self.also})
        context = [self.backbone_digest, describe_path(backbone.config), [*prefix_ids]]
        keys = [sha256_json([context, backbone.frame.encode_plain(text)]) for text in texts]
        with open_cache(self.folder) as cache:
            stored = {n: [cache.get(f"{key}:{n}") for key in keys] for n in layers}
            missing = [i for i in range(len(texts)) if any(stored[n][i] is None for n in layers)]
            found = compute_phi(backbone, [texts[i] for i in missing], every, prefix_ids, progress)
            with cache.transact():
                for layer, phi in found.items():
                    for index, row in zip(missing, phi, strict=True):
                        cache.set(f"{keys[index]}:{layer}", row.tobytes())
                        if layer in stored:
                            stored[layer][index] = row.tobytes()
        shape = (len(texts), backbone.config.hidden)
        return {n: np.frombuffer(b"".join(stored[n]), np.float32).reshape(shape) for n in layers}
