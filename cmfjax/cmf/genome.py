"""The genome: a sealed trunk, the hash that names it, and the lineage of what was added."""

import struct
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from itertools import pairwise

from cmfjax._io.files import Json
from cmfjax.cmf import dtypes, jsontext
from cmfjax.cmf.directory import Entry, is_trunk
from cmfjax.cmf.hashing import Bytes, hash64, hex64
from cmfjax.errors import FormatError


def trunk_hash(header: Json, entries: Iterable[Entry], sections: Mapping[str, Bytes]) -> int:
    """Hash of the trunk's directory entries, architecture and tokenizer. Reads no weights."""
    text = bytearray(b"cmf-trunk-v1\0")
    for entry in sorted((e for e in entries if is_trunk(e.name)), key=lambda e: e.name):
        rank = len(entry.shape)
        text += entry.name.encode() + bytes([0, dtypes.NAMES.index(entry.dtype), 0, rank])
        text += struct.pack(f"<{rank}QxQ", *entry.shape, entry.hash)
    text += b"\x1e" + jsontext.canonical(header["arch"])
    text += b"\x1e" + struct.pack("<Q", hash64(sections.get("vocab", b"")))
    text += b"\x1e" + jsontext.canonical(header.get("tokenizer_config"))
    executed = [sections.get(name, b"") for name in ("masks", "index")]
    if any(map(len, executed)):
        text += b"\x1eexec\0"
        for section in executed:
            text += struct.pack("<BQ", 1, hash64(section)) if len(section) else b"\0"
    return hash64(text)


def add_event(header: Json, event: str, detail: Json) -> int:
    """Append a lineage event to `header` and return its sequence number."""
    lineage = header.setdefault("lineage", [])
    seq = lineage[-1]["seq"] + 1 if lineage else 0
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    lineage.append({"seq": seq, "event": event, "ts": now, "detail": detail})
    return seq


def seal(header: Json, genome_id: str, encoding: str, trunk: int) -> None:
    header["genome"] = {
        "id": genome_id,
        "generation": 0,
        "status": "sealed",
        "trunk_hash": hex64(trunk),
        "master_trunk_hash": hex64(trunk),
        "encoding": encoding,
    }
    moe = header["arch"].get("moe")
    if moe and moe.get("router_resonance"):
        header["genome"]["moe_experts"] = moe["num_experts"]
    add_event(header, "birth", {"genome": genome_id, "trunk_hash": hex64(trunk)})


def binding(header: Json) -> Json:
    """The `bound` field that ties a skill record to this file's genome."""
    genome = header["genome"]
    return {
        "genome_id": genome["id"],
        "generation": genome["generation"],
        "master_trunk_hash": genome["master_trunk_hash"],
    }


def check_genome(header: Json, entries: Iterable[Entry], sections: Mapping[str, Bytes]) -> None:
    genome = header.get("genome")
    if genome is None:
        return
    if header.get("shard") is not None:
        raise FormatError("a shard cannot be a genome")
    if not len(sections["vocab"]):
        raise FormatError("a genome must embed its tokenizer")
    provenance = header.get("provenance")
    if isinstance(provenance, dict) and provenance.get("o1_attn") is not None:
        raise FormatError("a genome cannot carry provenance.o1_attn")
    actual = trunk_hash(header, entries, sections)
    if int(genome["trunk_hash"], 16) != actual:
        raise FormatError(
            f"the trunk changed after it was sealed: its hash is {hex64(actual)}, "
            f"but the genome records {genome['trunk_hash']}"
        )
    if genome["encoding"] == "f32" and int(genome["master_trunk_hash"], 16) != actual:
        raise FormatError("an f32 genome's master_trunk_hash must equal its trunk_hash")
    experts = (header["arch"].get("moe") or {}).get("num_experts")
    if genome.get("moe_experts") not in (None, experts):
        raise FormatError("genome.moe_experts differs from arch.moe.num_experts")


def check_history(header: Json, data_length: int) -> None:
    if any(a["seq"] >= b["seq"] for a, b in pairwise(header.get("lineage", []))):
        raise FormatError("lineage sequence numbers must increase")
    for segment in header.get("segments", []):
        if not segment["data_start"] <= segment["data_end"] <= data_length:
            raise FormatError(f"segment {segment['id']!r} lies outside the data section")
