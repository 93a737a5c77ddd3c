"""Logit dumps: one record for each prompt, and a sidecar that says how they were made."""

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import (
    Json,
    StrPath,
    explain_os_errors,
    publish,
    refuse_existing,
    sha256_file,
    write_json,
)
from cmfjax._io.progress import Progress, silent
from cmfjax.data import read_prompts
from cmfjax.data.columns import USUAL, Columns
from cmfjax.engine import ONE_USER_ROWS
from cmfjax.engine.paths import describe_path
from cmfjax.errors import FormatError, InputError
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.model.loading import Loader
from cmfjax.model.settings import Settings
from cmfjax.routing import Decision, Lanes
from cmfjax.routing.lookup.step import key_first_records

RECORD_HEADER = struct.Struct("<IBII")


@dataclass(frozen=True)
class Record:
    index: int
    route: int
    """0 for the backbone, else 1 plus the skill's position in the header."""
    shape: tuple[int, int]
    offset: int = 0


def meta_path(dump: StrPath) -> Path:
    return Path(f"{dump}.meta.json")


def route_codes(file: cmf.CmfFile, decisions: Sequence[Decision]) -> list[int]:
    codes = {name: code for code, name in enumerate([None, *file.skills])}
    chosen = [codes[decision.skill] for decision in decisions]
    if max(chosen, default=0) > 255:
        raise InputError("a dump can name only the first 255 skills of a file")
    return chosen


def refuse_masks(file: cmf.CmfFile) -> None:
    if file.masks:
        raise InputError(f"{file.path} carries a mask catalog, and G2 is defined only without one")


def dump_logits(
    model: StrPath,
    prompts: StrPath,
    out: StrPath,
    *,
    tokens: int = 64,
    route: str | None = None,
    include_quarantine: bool = False,
    rows: int | None = None,
    lookup_mode: str | None = None,
    growth: str | None = None,
    frame: str = "classic",
    columns: Columns = USUAL,
    overwrite: bool = False,
    progress: Progress = silent,
    on_decision: Callable[[int, Decision], None] = lambda *_: None,
) -> Json:
    """Write each prompt's logits at its last position and at `tokens` greedy steps."""
    if tokens < 0:
        raise InputError("--tokens cannot be negative")
    refuse_existing(out, overwrite, [model, prompts])
    file = cmf.open(model)
    refuse_masks(file)
    texts = [row.request for row in read_prompts(prompts, columns)]
    settings = Settings.resolve(growth=growth, lookup_mode=lookup_mode)
    loader = Loader(file, settings, frame=frame, dated=False)
    lanes = Lanes(loader, include_quarantine=include_quarantine)
    _remove_older(Path(out), model, prompts)
    route = route or ("auto" if file.header.get("router") else "none")
    decisions = lanes.decide(texts, route, progress)
    for numbered in enumerate(decisions):
        on_decision(*numbered)
    codes, shape = route_codes(file, decisions), (tokens + 1, lanes.config.vocab)
    with publish(out) as stream:
        for done, (index, logits) in enumerate(lanes.logits(texts, decisions, tokens, rows), 1):
            stream.seek(index * (RECORD_HEADER.size + logits.nbytes))
            stream.write(RECORD_HEADER.pack(index, codes[index], *shape))
            stream.write(logits.astype("<f4", copy=False).data)
            progress("Dumping logits", done, len(texts))
    meta = describe_run(lanes, decisions, rows) | {
        "dump": str(out),
        "model": str(model),
        "prompts": str(prompts),
        "prompts_sha256": sha256_file(prompts),
        "records": len(texts),
        "tokens": tokens,
        "positions_per_record": tokens + 1,
        "route_mode": route,
    }
    write_json(meta_path(out), meta)
    return meta | {
        "include_quarantine": include_quarantine,
        "lookup_hits": sum(bool(d.lookup and d.lookup.hit) for d in decisions),
        "lookup_key_first": sum(d.decided_by == "key_first" for d in decisions),
        "route_counts": dict(Counter(decision.target for decision in decisions)),
        "route_codes": {str(code): name for code, name in enumerate(["backbone", *file.skills])},
        "out": str(out),
        "meta": str(meta_path(out)),
        "bytes": Path(out).stat().st_size,
    }


def _remove_older(out: Path, *inputs: StrPath) -> None:
    """Before the work, or a run that fails would leave an older dump to be compared as its own."""
    if out.exists() and any(map(out.samefile, inputs)):
        raise InputError(f"{out} is an input of this dump; choose another --out")
    with explain_os_errors("replace", out):
        meta_path(out).unlink(missing_ok=True)
        out.unlink(missing_ok=True)


def describe_run(lanes: Lanes, decisions: Sequence[Decision], rows: int | None) -> Json:
    """The part of a dump's sidecar that a comparison reads."""
    forward = describe_path(lanes.config, rows)
    return {
        "version": 1,
        # cortiq's names for the path that serves one request, and for the one that measures.
        "path": "auto" if rows == ONE_USER_ROWS else "per-op",
        "path_fingerprint": forward["fingerprint"],
        "forward_path": forward,
        "frame": lanes.frame.contract,
        "growth": lanes.growth.mode,
        "shell": "on" if lanes.growth.shell else "off",
        "lookup_mode": lanes.lookup.mode,
        "key_first_records": key_first_records(lanes.file),
        "key_first_indices": [i for i, d in enumerate(decisions) if d.decided_by == "key_first"],
        "fingerprint": fingerprint(lanes.file),
    }


def index_records(dump: StrPath) -> list[Record]:
    """Read a dump's record headers, skipping the logits."""
    records = []
    with explain_os_errors("read", dump), Path(dump).open("rb") as stream:
        size, position = Path(dump).stat().st_size, 0
        while position < size:
            stream.seek(position)
            header = stream.read(RECORD_HEADER.size)
            if len(header) < RECORD_HEADER.size:
                raise FormatError(f"{dump}: truncated record header at byte {position}")
            index, route, positions, vocab = RECORD_HEADER.unpack(header)
            records.append(Record(index, route, (positions, vocab), stream.tell()))
            position = stream.tell() + 4 * positions * vocab
            if position > size:
                raise FormatError(f"{dump}: record {index} runs past the end of the file")
            if not positions * vocab:
                raise FormatError(f"{dump}: record {index} holds no logits")
    return records


def read_logits(dump: StrPath, record: Record) -> np.ndarray:
    count = record.shape[0] * record.shape[1]
    return np.fromfile(dump, "<f4", count, offset=record.offset).reshape(record.shape)
