"""The training domain: the inputs and loader geometry that every row must come from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from cmfjax.training.strict.fields import (
    NO_DIGEST,
    digest,
    encode,
    require,
    require_digests,
    require_words,
)

_GEOMETRY = ("window", "pad_id", "mask_id", "block_size", "batch_size", "mask_permille")


@dataclass(frozen=True)
class Manifest:
    identity: bytes
    caps: Sequence[int]
    """The most entries, keys in all, records in one input, and bytes in one record."""

    def __post_init__(self) -> None:
        require_digests(self, "identity")
        require_words(self, "caps")
        require(self.identity != NO_DIGEST, "a manifest's identity is zero")
        require(len(self.caps) == 4 and all(self.caps), "a manifest needs four caps above 0")


@dataclass(frozen=True, kw_only=True)
class Domain:
    manifests: Sequence[Manifest]
    window: int
    pad_id: int
    mask_id: int
    block_size: int
    batch_size: int
    mask_permille: int
    training_seed: str
    """A decimal number of any width."""
    mask_policy: bytes

    def __post_init__(self) -> None:
        require_digests(self, "mask_policy")
        require_words(self, *_GEOMETRY)
        require(self.manifests, "the domain has no manifest")
        require(
            all(a.identity < b.identity for a, b in pairwise(self.manifests)),
            "the domain's manifests must be in strictly increasing order of identity",
        )
        for name in ("window", "block_size", "batch_size"):
            require(getattr(self, name), f"the domain's {name} is 0")
        require(1 <= self.mask_permille <= 1000, "mask_permille must be from 1 to 1000")
        require(self.mask_policy != NO_DIGEST, "the domain's mask_policy is zero")
        require(
            isinstance(self.training_seed, str)
            and re.fullmatch("0|[1-9][0-9]*", self.training_seed),
            f"training_seed must be a string of digits with no leading 0: {self.training_seed!r}",
        )

    @property
    def record_limit(self) -> int:
        """The most episodes in a roster, and also the most anchors."""
        return min(manifest.caps[2] for manifest in self.manifests)

    @property
    def identity(self) -> bytes:
        return digest(
            b"xlog.semantic.training-domain.v1\0",
            len(self.manifests),
            *(encode(manifest.identity, *manifest.caps) for manifest in self.manifests),
            *(getattr(self, name) for name in _GEOMETRY),
            len(self.training_seed),
            self.training_seed.encode(),
            self.mask_policy,
        )
