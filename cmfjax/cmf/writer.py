"""Writing a new file, one tensor in memory at a time."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cmfjax._io.files import Json, StrPath, publish, refuse_existing
from cmfjax._io.validation import check
from cmfjax.cmf import directory, envelope, genome, jsontext, schema
from cmfjax.cmf.directory import Entry
from cmfjax.cmf.encode import encode
from cmfjax.cmf.envelope import Envelope, Span
from cmfjax.cmf.hashing import hash64, hex64
from cmfjax.cmf.reader import map_part
from cmfjax.errors import InputError


@dataclass(frozen=True)
class Tensor:
    """A tensor to store as `dtype`. Give `values` as a function to load it only when written."""

    name: str
    dtype: str
    values: np.ndarray | Callable[[], np.ndarray]

    def encode_after(self, end: int) -> tuple[Entry, np.ndarray]:
        """Its directory entry and payload, placed after `end` in the data section."""
        values = np.asarray(self.values() if callable(self.values) else self.values)
        try:
            payload = encode(self.dtype, values)
        except InputError as error:
            raise InputError(f"tensor {self.name}: {error}") from None
        offset, size = directory.place(end, len(payload)), len(payload)
        return Entry(self.name, self.dtype, values.shape, offset, size, hash64(payload)), payload


def write(
    path: StrPath,
    header: Json,
    tensors: Sequence[Tensor],
    *,
    vocab: bytes = b"",
    genome_id: str | None = None,
    encoding: str = "f32",
    overwrite: bool = False,
) -> None:
    """Write a model file. It appears under `path` only when complete and valid.

    Args:
        header: At least `arch` and `quant_type`.
        vocab: The bytes of `tokenizer.json`.
        genome_id: If given, seal the trunk as a genome of this name, so that it can take skills.
        encoding: The genome's label for how its weights are stored.
    """
    refuse_existing(path, overwrite)
    base = {"format": "cmf", "version": 2} | header
    check(schema.Header, base, "header")
    if vocab:
        base["section_hashes"] = {"vocab": hex64(hash64(vocab))}

    def finish(entries: list[Entry]) -> tuple[Json, bytes, bytes]:
        final = copy.deepcopy(base)
        if genome_id is not None:
            trunk = genome.trunk_hash(final, entries, {"vocab": vocab})
            genome.seal(final, genome_id, encoding, trunk)
        return final, jsontext.dumps(final), directory.pack(entries)

    # Neither length depends on shapes or hashes, so the data can be written first.
    _, header_bytes, listing = finish([Entry(t.name, "f32", (), 0, 0, 0) for t in tensors])
    listing_span = Span(envelope.SIZE + len(header_bytes), len(listing))
    data_offset = listing_span.end + -listing_span.end % envelope.DATA_ALIGNMENT
    with publish(path, shared=True) as stream:
        entries, end = [], 0
        for tensor in tensors:
            entry, payload = tensor.encode_after(end)
            stream.seek(data_offset + entry.offset)
            stream.write(payload.data)
            entries.append(entry)
            end = entry.offset + entry.nbytes
        stream.truncate(data_offset + end)
        stream.seek(data_offset + end)
        stream.write(vocab)
        final, header_bytes, listing = finish(entries)
        spans = Envelope(
            envelope.features_of(final, (entry.dtype for entry in entries), has_masks=False),
            header=Span(envelope.SIZE, len(header_bytes)),
            directory=listing_span,
            data=Span(data_offset, end),
            masks=Span(),
            vocab=Span(data_offset + end, len(vocab)) if vocab else Span(),
            index=Span(),
            header_hash=hash64(header_bytes),
            directory_hash=hash64(listing),
        )
        stream.seek(0)
        stream.write(spans.pack() + header_bytes + listing)
        stream.flush()
        map_part(Path(path), stream.fileno())
