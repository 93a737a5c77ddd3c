"""The first 128 bytes of a file: where its sections lie and which features it needs."""

import enum
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cmfjax._io.files import Json
from cmfjax.errors import FormatError, UnsupportedError

SIZE = 128
DATA_ALIGNMENT = 4096
MAX_HEADER_BYTES = 128 << 20
_MAGIC, _VERSION = b"CMF\x01", 2
_LAYOUT = struct.Struct("<4sIII14Q")
_SECTIONS = ("header", "directory", "data", "masks", "vocab", "index")


class Feature(enum.IntFlag):
    TENSOR_DIR = 1 << 0
    BINARY_MASKS = 1 << 1
    QUANT_2F = 1 << 2
    LOOP_MASKS = 1 << 5
    SKILL_FILE = 1 << 6
    PRISM_HADAMARD = 1 << 7
    PRISM_AFFINE = 1 << 8
    SKILLS_V2 = 1 << 9
    ROUTER_V2 = 1 << 10
    DECISION = 1 << 11
    BOUNDED_STATE = 1 << 12
    GENOME = 1 << 13


_KNOWN = sum(Feature)
CROSS_CHECKED = Feature(_KNOWN & ~0x7F)


class Span(NamedTuple):
    offset: int = 0
    length: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.length


@dataclass(frozen=True)
class Envelope:
    features: Feature
    header: Span
    directory: Span
    data: Span
    masks: Span
    vocab: Span
    index: Span
    header_hash: int
    directory_hash: int

    def pack(self) -> bytes:
        spans = [word for name in _SECTIONS for word in getattr(self, name)]
        hashes = (self.header_hash, self.directory_hash)
        return _LAYOUT.pack(_MAGIC, _VERSION, 0, self.features, *spans, *hashes)

    @classmethod
    def parse(cls, head: bytes, file_size: int) -> "Envelope":
        if not _MAGIC.startswith(head[:4]):
            raise FormatError(f"not a CMF file: it starts with {head[:4]!r}")
        if len(head) < SIZE:
            raise FormatError(f"truncated: {len(head)} bytes, but the envelope alone is {SIZE}")
        _, version, _, features, *words = _LAYOUT.unpack(head)
        if version != _VERSION:
            raise UnsupportedError(f"CMF version {version} is not supported, only {_VERSION}")
        if features & ~_KNOWN:
            raise UnsupportedError(f"needs unknown feature bits {features & ~_KNOWN:#x}")
        spans = {name: Span(*words[2 * i : 2 * i + 2]) for i, name in enumerate(_SECTIONS)}
        for name, span in spans.items():
            if span.length and span.end > file_size:
                raise FormatError(
                    f"truncated: the {name} section ends at byte {span.end} of {file_size}"
                )
        if not spans["header"].length or not spans["directory"].length:
            raise FormatError("the header or the directory is empty")
        if spans["header"].length > MAX_HEADER_BYTES:
            raise FormatError(f"the header is larger than the limit of {MAX_HEADER_BYTES} bytes")
        if spans["data"].length and spans["data"].offset % DATA_ALIGNMENT:
            raise FormatError(f"the data section is not aligned to {DATA_ALIGNMENT} bytes")
        return cls(Feature(features), **spans, header_hash=words[12], directory_hash=words[13])


def features_of(header: Json, dtypes: Iterable[str], has_masks: bool) -> Feature:
    """The feature bits that this content requires."""
    arch, skills = header["arch"], header.get("skills", [])
    prism = arch.get("prism_hadamard")
    needed = {
        Feature.TENSOR_DIR: True,
        Feature.BINARY_MASKS: has_masks,
        Feature.QUANT_2F: not {"q8_2f", "vbit"}.isdisjoint(dtypes),
        Feature.LOOP_MASKS: has_masks and arch.get("num_loops", 1) > 1,
        Feature.SKILL_FILE: any(skill.get("base_dir_hash") for skill in skills),
        Feature.PRISM_HADAMARD: prism is not None,
        Feature.PRISM_AFFINE: prism is not None and prism.get("affine") is not None,
        Feature.SKILLS_V2: any(skill.get("kind") is not None for skill in skills),
        Feature.ROUTER_V2: header.get("router") is not None,
        Feature.DECISION: arch["arch_name"].startswith("cortiq-decision-"),
        Feature.BOUNDED_STATE: arch.get("anchor_core") is not None,
        Feature.GENOME: header.get("genome") is not None,
    }
    return Feature(sum(bit for bit, present in needed.items() if present))
