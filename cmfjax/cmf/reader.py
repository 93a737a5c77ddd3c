"""Opening a file: validate everything but the weights, and map those without reading them."""

import hashlib
import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cmfjax._io.files import Json, StrPath, explain_os_errors
from cmfjax._io.validation import check
from cmfjax.cmf import directory, envelope, genome, jsontext, schema
from cmfjax.cmf.decode import decode
from cmfjax.cmf.directory import Entry
from cmfjax.cmf.encoder import PREFIX
from cmfjax.cmf.envelope import Envelope, Span
from cmfjax.cmf.hashing import Bytes
from cmfjax.cmf.kinds.kind import Contents
from cmfjax.cmf.masks import Mask, check_sparse_index, parse_masks
from cmfjax.cmf.records import check_records
from cmfjax.errors import FormatError, InputError, UnsupportedError, naming

SECTIONS = ("masks", "vocab", "index")


@dataclass(frozen=True, eq=False)
class Part:
    """One file on disk: a whole model, or one shard of it."""

    path: Path
    content: np.ndarray
    envelope: Envelope
    header: Json
    entries: Mapping[str, Entry]
    refuse_if_rewritten: Callable[[], None] = lambda: None

    def span(self, span: Span) -> np.ndarray:
        self.refuse_if_rewritten()
        return self.content[span.offset : span.end]

    def payload(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        return self.span(Span(self.envelope.data.offset + entry.offset, entry.nbytes))

    @property
    def sections(self) -> dict[str, np.ndarray]:
        return {name: self.span(getattr(self.envelope, name)) for name in SECTIONS}


@dataclass(frozen=True, eq=False, repr=False)
class CmfFile:
    """An open model file. `header` is its JSON and `tensors` its directory; treat both as fixed.

    Later appends to the file do not show here; open it again.
    """

    path: Path
    header: Json
    tensors: Mapping[str, Entry]
    parts: tuple[Part, ...]

    def __repr__(self) -> str:
        return f"CmfFile({str(self.path)!r}, {len(self.tensors)} tensors)"

    def raw(self, name: str) -> np.ndarray:
        """The stored bytes of a tensor, as a read-only uint8 view of the file."""
        for part in self.parts:
            if name in part.entries:
                return part.payload(name)
        raise InputError(f"{self.path} has no tensor {name!r}; `info --tensors ''` lists them")

    def dequantize(self, name: str) -> np.ndarray:
        """The values of a tensor, as a new float32 array."""
        payload, entry = self.raw(name), self.tensors[name]
        try:
            return decode(entry.dtype, entry.shape, payload)
        except (FormatError, UnsupportedError) as error:
            raise type(error)(f"{self.path}: tensor {name}: {error}") from None

    @property
    def vocab(self) -> bytes:
        """The embedded `tokenizer.json`; empty if there is none."""
        return self.parts[0].sections["vocab"].tobytes()

    @property
    def masks(self) -> tuple[Mask, ...]:
        return parse_masks(self.parts[0].sections["masks"], self.header["arch"])

    @property
    def skills(self) -> dict[str, Json]:
        """Skill records by id, in header order."""
        return {skill["id"]: skill for skill in self.header.get("skills", [])}

    def skill(self, skill_id: str) -> Json:
        if skill_id not in self.skills:
            known = ", ".join(self.skills) or "none"
            raise InputError(f"{self.path} has no skill {skill_id!r}; its skills: {known}")
        return self.skills[skill_id]

    @cached_property
    def trunk_hash(self) -> int:
        return genome.trunk_hash(self.header, self.tensors.values(), self.parts[0].sections)

    @cached_property
    def trunk_sha256(self) -> str:
        """Digest of every byte that the backbone runs with. Reads the whole trunk."""
        settings = [self.header["arch"], self.header.get("tokenizer_config")]
        context: list[Bytes] = [jsontext.canonical(settings), *self.parts[0].sections.values()]
        return self._digest(filter(directory.is_trunk, self.tensors), context)

    @cached_property
    def encoder_sha256(self) -> str:
        settings = jsontext.canonical(self.header["encoder"])
        return self._digest((n for n in self.tensors if n.startswith(PREFIX)), [settings])

    def skill_sha256(self, skill_id: str) -> str:
        """Digest of a skill's tensors."""
        return self._digest(n for n in self.tensors if n.startswith(f"skill.{skill_id}."))

    def _digest(self, names: Iterable[str], context: Iterable[Bytes] = ()) -> str:
        digest = hashlib.sha256()
        for item in context:
            digest.update(hashlib.sha256(memoryview(item)).digest())  # type: ignore[arg-type]
        for name in sorted(names):
            entry = self.tensors[name]
            digest.update(jsontext.dumps([name, entry.dtype, entry.shape, entry.nbytes]))
            digest.update(self.raw(name).data)
        return digest.hexdigest()


def open(path: StrPath) -> CmfFile:
    """Open a `.cmf` file, or a sharded model through its first shard."""
    first = open_part(Path(path))
    parts = [first, *_other_shards(first)]
    tensors: dict[str, Entry] = {}
    for part in parts:
        for name in tensors.keys() & part.entries.keys():
            raise FormatError(f"{part.path}: tensor {name} is also in an earlier shard")
        tensors |= part.entries
    return CmfFile(first.path, first.header, tensors, tuple(parts))


def open_part(path: Path) -> Part:
    with explain_os_errors("read", path), path.open("rb") as stream:
        return map_part(path, stream.fileno())


def map_part(path: Path, descriptor: int) -> Part:
    # The envelope is read before the size: an append grows the file first and repoints it last.
    head = os.pread(descriptor, envelope.SIZE, 0)
    size = os.fstat(descriptor).st_size
    with naming(path):
        spans = Envelope.parse(head, size)
        content = np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
        part = Part(path, content, spans, {}, {})
        entries = directory.parse(part.span(spans.directory).data, spans.data.length)
        header = jsontext.loads(part.span(spans.header).tobytes(), "the header")
        part = replace(part, header=header, entries=entries)
        check_contents(Contents(header, entries, part.payload), spans, part.sections)
    return replace(part, refuse_if_rewritten=_Original(part, os.fstat(descriptor)).check)


class _Original:
    """Notices when another file is copied over a mapped one, whose bytes then change under it.

    An append or a rename changes nothing that was mapped, and passes.
    """

    def __init__(self, part: Part, opened: os.stat_result) -> None:
        self._part, self._path, self._seen = part, part.path.absolute(), opened
        self._digest = self._describe()

    def check(self) -> None:
        try:
            now = self._path.stat()
        except OSError:
            return
        unchanged = (now.st_size, now.st_mtime_ns) == (self._seen.st_size, self._seen.st_mtime_ns)
        if unchanged or not os.path.samestat(now, self._seen):
            return
        if now.st_size < len(self._part.content) or self._describe() != self._digest:
            raise InputError(f"{self._part.path} was overwritten while it was open; open it again")
        self._seen = now

    def _describe(self) -> bytes:
        spans = self._part.envelope.header, self._part.envelope.directory
        return hashlib.sha256(b"".join(self._part.span(span).data for span in spans)).digest()


def check_contents(contents: Contents, spans: Envelope, sections: dict[str, np.ndarray]) -> None:
    """Every rule that a reader enforces. Writers call it on what they are about to commit."""
    header = contents.header
    check(schema.Header, header, "header")
    if len(header["arch"]["layer_types"]) != header["arch"]["num_layers"]:
        raise FormatError("header.arch.layer_types must have one entry per layer")
    derived = envelope.features_of(header, (), has_masks=False)
    if mismatch := (derived ^ spans.features) & envelope.CROSS_CHECKED:
        raise FormatError(f"the feature bit {mismatch.name} disagrees with the header")
    parse_masks(sections["masks"], header["arch"])
    check_sparse_index(sections["index"])
    genome.check_genome(header, contents.entries.values(), sections)
    genome.check_history(header, spans.data.length)
    check_records(contents)


def _other_shards(first: Part) -> Iterable[Part]:
    shard = first.header.get("shard")
    if shard is None or shard["count"] == shard["no"] == 1:
        return
    count = shard["count"]
    suffix = f"-00001-of-{count:05}.cmf"
    if shard["no"] != 1 or not first.path.name.endswith(suffix):
        raise FormatError(
            f"{first.path} is shard {shard['no']} of {count}; open the one ending in {suffix}"
        )
    stem = first.path.name.removesuffix(suffix)
    for number in range(2, count + 1):
        part = open_part(first.path.with_name(f"{stem}-{number:05}-of-{count:05}.cmf"))
        found = part.header.get("shard") or {}
        if (found.get("no"), found.get("count")) != (number, count):
            raise FormatError(f"{part.path} is not shard {number} of {count}")
        yield part
