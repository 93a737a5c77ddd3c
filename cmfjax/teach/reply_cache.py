"""Remembering the backbone's greedy replies, for retention and agreement. No gate reads this."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cmfjax._io import caching
from cmfjax._io.files import sha256_json
from cmfjax._io.progress import Progress, silent
from cmfjax.engine.paths import describe_path
from cmfjax.model import Model, generate


@dataclass(frozen=True)
class ReplyCache:
    folder: Path
    backbone_digest: str

    def generate(
        self,
        backbone: Model,
        prompts: Sequence[Sequence[int]],
        tokens: int,
        progress: Progress = silent,
    ) -> list[list[int]]:
        """A reply does not depend on its batch, so each is kept by itself."""
        path, stops = describe_path(backbone.config), [*backbone.frame.stop_ids]
        run = sha256_json([self.backbone_digest, path, stops, tokens])
        keys = [f"reply:{sha256_json([run, [*ids]])}" for ids in prompts]
        stored = caching.recall(self.folder, keys)
        missing = [index for index, reply in enumerate(stored) if reply is None]
        found = generate(backbone, [prompts[i] for i in missing], tokens, progress=progress)
        new = {
            keys[i]: np.array(r, np.int32).tobytes() for i, r in zip(missing, found, strict=True)
        }
        caching.keep(self.folder, new)
        replies = (reply or new[key] for key, reply in zip(keys, stored, strict=True))
        return [np.frombuffer(reply, np.int32).tolist() for reply in replies]
