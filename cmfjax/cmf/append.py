"""Growing a file at its tail. Bytes from 128 to the old end never change.

New bytes reach the disk first and the envelope is repointed last, in one write. A crash
therefore leaves the old model or the new one.
"""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cmfjax._io.files import Json, StrPath, exclusive, explain_os_errors
from cmfjax.cmf import directory, envelope, genome, jsontext
from cmfjax.cmf.directory import Entry
from cmfjax.cmf.envelope import Feature, Span
from cmfjax.cmf.hashing import Bytes, as_bytes, hash64
from cmfjax.cmf.kinds import kind_of
from cmfjax.cmf.kinds.kind import Contents
from cmfjax.cmf.reader import Part, check_contents, map_part, open_part
from cmfjax.cmf.writer import Tensor
from cmfjax.errors import FormatError, InputError

_GENOME_IDENTITY = ("id", "generation", "trunk_hash", "master_trunk_hash", "encoding", "parent")


@dataclass(frozen=True)
class Appended:
    old_len: int
    new_len: int


def append_skill(
    path: StrPath,
    record: Json,
    tensors: Sequence[Tensor],
    edit: Callable[[Json], object] | None = None,
) -> Appended:
    """Append a skill record and its tensors. `edit` may change the header in the same commit."""
    skill_id = record["id"]
    with _locked(Path(path)) as (descriptor, old):
        header, data = copy.deepcopy(old.header), old.envelope.data
        if any(skill["id"] == skill_id for skill in header.get("skills", [])):
            raise InputError(f"{path} already has a skill {skill_id!r}; choose another id")
        if record.get("base_dir_hash") is not None:
            raise InputError("a standalone skill record (base_dir_hash) cannot be appended")
        for tensor in tensors:
            if not tensor.name.startswith(f"skill.{skill_id}."):
                raise InputError(f"tensor {tensor.name} does not belong to skill {skill_id!r}")
        added, end = _placed(old, tensors)
        extent = [added[0][0].offset, end] if added else [data.length, data.length]
        header.setdefault("skills", []).append(record)
        if not header.setdefault("segments", []):
            sealed = header.get("genome")
            trunk = ("genome", sealed["id"]) if sealed else ("base", header["arch"]["arch_name"])
            header["segments"].append(_segment(*trunk, 0, data.length))
        if added:
            header["segments"].append(_segment("skill", skill_id, *extent))
        detail = {"skill": skill_id, "tensors": len(added), "data": extent}
        genome.add_event(header, "skill_committed", detail)
        if edit is not None:
            edit(header)
        return _commit(descriptor, old, header, added)


def append_encoder(path: StrPath, settings: Json, tensors: Sequence[Tensor]) -> Appended:
    with _locked(Path(path)) as (descriptor, old):
        if "encoder" in old.header:
            raise InputError(f"{path} already holds an encoder")
        header = copy.deepcopy(old.header) | {"encoder": settings}
        genome.add_event(header, "encoder_added", {"name": settings["name"]})
        return _commit(descriptor, old, header, _placed(old, tensors)[0])


def _placed(old: Part, tensors: Sequence[Tensor]) -> tuple[list[tuple[Entry, np.ndarray]], int]:
    """Each tensor's entry and payload, after the file's end; and where the last one ends."""
    data, added = old.envelope.data, []
    end = max(len(old.content) - data.offset, data.length)
    for tensor in tensors:
        added.append(tensor.encode_after(end))
        end = added[-1][0].offset + added[-1][0].nbytes
    return added, end


def update_header(path: StrPath, edit: Callable[[Json], object]) -> Appended:
    """Append a new header: a copy of the current one, changed in place by `edit` under the lock."""
    with _locked(Path(path)) as (descriptor, old):
        header = copy.deepcopy(old.header)
        edit(header)
        for key in ("section_hashes", "segments", "encoder"):
            if header.get(key) != old.header.get(key):
                raise InputError(f"a header update cannot change {key}")
        return _commit(descriptor, old, header, None)


def drop_drafts(path: StrPath) -> None:
    """Remove the earlier headers that lie after the last tensor, from a file that is not yet out.

    Each holds every skill's descriptor and reports, and one `teach` writes a few for each skill.
    """
    with _locked(Path(path)) as (descriptor, old):
        _commit(descriptor, old, old.header, [])  # first out of the way, so that a crash is safe
    with _locked(Path(path)) as (descriptor, old):
        spans = old.envelope
        header = Span(spans.data.end, spans.header.length)
        moved = replace(spans, header=header, directory=Span(header.end, spans.directory.length))
        text, listing = (old.span(span).tobytes() for span in (spans.header, spans.directory))
        if moved.directory.end <= spans.header.offset:
            _write_then_repoint(descriptor, old, [(header.offset, text + listing)], moved.pack())
            os.ftruncate(descriptor, moved.directory.end)


def _segment(kind: str, owner: str, start: int, end: int) -> Json:
    return {"kind": kind, "id": owner, "data_start": start, "data_end": end}


@contextmanager
def _locked(path: Path) -> Iterator[tuple[int, Part]]:
    with (
        explain_os_errors("append to", path),
        path.open("r+b", buffering=0) as stream,
        exclusive(stream, f"{path} is locked by another writer; try again later"),
    ):
        part = map_part(path, stream.fileno())
        if part.header.get("shard") or part.envelope.features & Feature.SKILL_FILE:
            raise InputError(f"{path} is a shard or a standalone skill, and takes no append")
        yield stream.fileno(), part


def _commit(
    descriptor: int, old: Part, header: Json, added: list[tuple[Entry, np.ndarray]] | None
) -> Appended:
    """Write `added` and `header`; a new directory too, unless `added` is None."""
    before, after = old.header.get("genome"), header.get("genome") or {}
    if before and any(before.get(key) != after.get(key) for key in _GENOME_IDENTITY):
        raise InputError(f"{old.path} is a sealed genome; an append cannot change its identity")
    spans, end = old.envelope, len(old.content)
    writes: list[tuple[int, Bytes]] = []
    for entry, payload in added or ():
        writes.append((spans.data.offset + entry.offset, payload))
        spans = replace(spans, data=Span(spans.data.offset, entry.offset + entry.nbytes))
        end = spans.data.end
    text = jsontext.dumps(header)
    spans = replace(spans, header=Span(end, len(text)), header_hash=hash64(text))
    writes.append((end, text))
    end, entries = spans.header.end, old.entries
    if added is not None:
        listing = directory.pack([*entries.values(), *(entry for entry, _ in added)])
        entries = directory.parse(memoryview(listing), spans.data.length)
        spans = replace(spans, directory=Span(end, len(listing)), directory_hash=hash64(listing))
        writes.append((end, listing))
        end = spans.directory.end
    derived = envelope.features_of(
        header, (entry.dtype for entry in entries.values()), has_masks=spans.masks.length > 0
    )
    spans = replace(spans, features=spans.features & ~envelope.CROSS_CHECKED | derived)

    fresh = {entry.name: payload for entry, payload in added or ()}
    contents = Contents(
        jsontext.loads(text, "the new header"),
        entries,
        lambda name: fresh[name] if name in fresh else old.payload(name),
    )
    try:
        envelope.Envelope.parse(spans.pack(), end)
        check_contents(contents, spans, old.sections)
        for skill in header.get("skills", []):
            if (check := kind_of(skill).check_new) and skill not in old.header.get("skills", []):
                check(contents, skill)
    except FormatError as error:
        raise FormatError(f"{old.path} is unchanged; the append is invalid: {error}") from None
    _write_then_repoint(descriptor, old, writes, spans.pack())
    return Appended(len(old.content), end)


def _write_then_repoint(
    descriptor: int, old: Part, writes: list[tuple[int, Bytes]], new_envelope: bytes
) -> None:
    old_envelope = old.content[: envelope.SIZE].tobytes()
    try:
        for offset, data in writes:
            _write_at(descriptor, offset, data)
        os.fsync(descriptor)
    except BaseException:
        os.ftruncate(descriptor, len(old.content))
        raise
    try:
        _write_at(descriptor, 0, new_envelope)
        os.fsync(descriptor)
        map_part(old.path, descriptor)
    except Exception:
        _write_at(descriptor, 0, old_envelope)
        os.fsync(descriptor)
        raise


def _write_at(descriptor: int, offset: int, data: Bytes) -> None:
    rest = as_bytes(data)
    while len(rest):
        written = os.pwrite(descriptor, rest.data, offset)
        rest, offset = rest[written:], offset + written


def seal(path: StrPath, genome_id: str) -> Appended:
    """Make a plain model file a genome, so that it can take skills. No earlier byte changes."""
    file = open_part(Path(path))
    matrices = Counter(entry.dtype for entry in file.entries.values() if len(entry.shape) > 1)

    def edit(header: Json) -> None:
        trunk = genome.trunk_hash(header, file.entries.values(), file.sections)
        genome.seal(
            header, genome_id, max(matrices, key=matrices.__getitem__, default="f32"), trunk
        )

    return update_header(path, edit)
