"""Remembering the digests of a reference's logits, which spares `teach` half of G2.

The candidate always runs. Where it does not match what is remembered, the reference runs too.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cmfjax.caching import open_cache
from cmfjax.data.conversations import Request
from cmfjax.files import sha256_json
from cmfjax.gates.fingerprint import backbone_digest
from cmfjax.model.decode.paths import ForwardPath, describe_path
from cmfjax.routing import Lanes


class ReferenceDigests:
    def __init__(
        self,
        folder: Path,
        reference: Lanes,
        prompts: Sequence[Request],
        tokens: int,
        path: ForwardPath,
    ) -> None:
        backbone = backbone_digest(reference.file)
        run = sha256_json([backbone, describe_path(reference.config, path), tokens])
        jobs = map(reference.job, prompts, reference.decide(prompts, "backbone"))
        ids = (job.ids or job.frame.encode_prompt(job.request) for job in jobs)
        self.folder, self.keys = folder, [f"g2:{sha256_json([run, [*own]])}" for own in ids]

    def recall(self) -> dict[int, bytes]:
        with open_cache(self.folder) as cache:
            return {i: found for i, key in enumerate(self.keys) if (found := cache.get(key))}

    def keep(self, digests: Mapping[int, bytes]) -> None:
        with open_cache(self.folder) as cache, cache.transact():
            for index, digest in digests.items():
                cache.set(self.keys[index], digest)
