"""Remembering the digests of a reference's logits, which spares `teach` half of G2.

The candidate always runs. Where it does not match what is remembered, the reference runs too.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cmfjax._io import caching
from cmfjax._io.files import sha256_json
from cmfjax.engine import Request
from cmfjax.engine.paths import describe_path
from cmfjax.gates.fingerprint import backbone_digest
from cmfjax.routing import Lanes


class ReferenceDigests:
    def __init__(
        self, folder: Path, reference: Lanes, requests: Sequence[Request], rows: int | None
    ) -> None:
        run = sha256_json([backbone_digest(reference.file), describe_path(reference.config, rows)])
        self.folder = folder
        self.keys = [f"g2:{sha256_json([run, [*r.ids], r.max_tokens])}" for r in requests]

    def recall(self) -> dict[int, bytes]:
        return {i: found for i, found in enumerate(caching.recall(self.folder, self.keys)) if found}

    def keep(self, digests: Mapping[int, bytes]) -> None:
        caching.keep(self.folder, {self.keys[index]: digest for index, digest in digests.items()})
