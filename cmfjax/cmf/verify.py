"""Checking every stored hash against the bytes that it covers."""

from cmfjax.cmf.hashing import hash64
from cmfjax.cmf.reader import CmfFile


def verify(file: CmfFile) -> list[str]:
    """What is damaged in `file`, one line each. Empty when every hash matches."""
    problems = []
    for part in file.parts:
        spans = part.envelope
        checks = [
            (name, part.span(span), stored)
            for name, span, stored in (
                ("the header", spans.header, spans.header_hash),
                ("the directory", spans.directory, spans.directory_hash),
            )
            if stored  # zero means that the writer recorded no hash
        ]
        recorded = part.header.get("section_hashes") or {}
        checks += [
            (f"the {name} section", data, int(recorded[name], 16))
            for name, data in part.sections.items()
            if recorded.get(name) and len(data)
        ]
        checks += [
            (f"tensor {name}", part.payload(name), e.hash) for name, e in part.entries.items()
        ]
        problems += [
            f"{part.path}: {name} does not match its hash"
            for name, data, stored in checks
            if hash64(data) != stored
        ]
    return problems
