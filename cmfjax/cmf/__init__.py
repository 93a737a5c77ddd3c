"""The CMF v2 container: read, write, verify and append. It does not import JAX."""

from cmfjax.cmf.append import append_skill, update_header
from cmfjax.cmf.hashing import hash64
from cmfjax.cmf.reader import CmfFile, open
from cmfjax.cmf.verify import verify
from cmfjax.cmf.writer import Tensor, write

__all__ = [
    "CmfFile",
    "Tensor",
    "append_skill",
    "hash64",
    "open",
    "update_header",
    "verify",
    "write",
]
