"""G1: the later file is the earlier one with bytes added, and nothing else."""

import numpy as np

from cmfjax import cmf
from cmfjax._io.files import Json, StrPath
from cmfjax.cmf import envelope
from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.hashing import hex64
from cmfjax.gates.fingerprint import fingerprint
from cmfjax.gates.gate import Gate, Trial

_CHUNK = 1 << 22


class SameBytes(Gate):
    name, title, command, per_skill = "g1", "G1 same bytes", "genome-verify", False
    headline = "Base model unchanged: bytes (G1)"

    def measure(self, trial: Trial) -> Json:
        return genome_verify(trial.reference.file.path, trial.candidate.file.path)

    def wrote(self, report: Json) -> bool:
        return "prefix_bytes_equal" in report

    def describe(self, report: Json) -> str:
        if report["pass"]:
            return f"{report['len_f0'] - envelope.SIZE:,} bytes of the earlier file are unchanged"
        return f"the earlier file changed (first at byte {report['prefix_first_diff']})"

    def advise(self, report: Json) -> str:
        return "The backbone's bytes changed in the work folder. Check the disk, and run again."


def genome_verify(f0: StrPath, f1: StrPath) -> Json:
    """Compare two files byte for byte from offset 128 to the end of `f0`, and their trunks."""
    before, after = cmf.open(f0), cmf.open(f1)
    old, new = before.parts[0].content, after.parts[0].content
    trunk = [name for name in before.tensors if is_trunk(name)]
    unmoved = {name for name, entry in before.tensors.items() if after.tensors.get(name) == entry}
    first_difference = _first_difference(old, new)
    report = {
        "f0": str(f0),
        "f1": str(f1),
        "trunk_hash_f0": hex64(before.trunk_hash),
        "trunk_hash_f1": hex64(after.trunk_hash),
        "equal": before.trunk_hash == after.trunk_hash,
        "genome_f0": (before.header.get("genome") or {}).get("trunk_hash"),
        "genome_f1": (after.header.get("genome") or {}).get("trunk_hash"),
        "trunk_entries": len(trunk),
        "trunk_entries_f1": sum(map(is_trunk, after.tensors)),
        "trunk_entries_equal": len(unmoved.intersection(trunk)),
        "entries_f0": len(before.tensors),
        "entries_f1": len(after.tensors),
        "all_entries_equal": len(unmoved) == len(before.tensors),
        "len_f0": len(old),
        "len_f1": len(new),
        "prefix_bytes_equal": first_difference is None,
        "prefix_first_diff": first_difference,
        # Equal entries are relative to the envelope's data offset, which the prefix leaves out.
        "trunk_sha256_equal": before.trunk_sha256 == after.trunk_sha256,
        "reference_skills": list(before.skills),
        "fingerprint": fingerprint(after),
    }
    required = ("equal", "all_entries_equal", "prefix_bytes_equal", "trunk_sha256_equal")
    return report | {"pass": all(report[key] for key in required)}


def _first_difference(old: np.ndarray, new: np.ndarray) -> int | None:
    if len(new) < len(old):
        return len(new)
    for start in range(envelope.SIZE, len(old), _CHUNK):
        end = min(start + _CHUNK, len(old))
        different = old[start:end] != new[start:end]
        if different.any():
            return start + int(different.argmax())
    return None
