"""What `info` says about a file."""

import math
from collections import Counter

from cmfjax._io.files import Json
from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.encoder import router_layer
from cmfjax.cmf.hashing import hex64
from cmfjax.cmf.reader import CmfFile

_WAIVERS = ("allow_failed", "allow_unmeasured", "reuse_unchecked")


def summarise(file: CmfFile, tensor_prefix: str | None = None) -> Json:
    header, router = file.header, file.header.get("router")
    trunk = [entry for entry in file.tensors.values() if is_trunk(entry.name)]
    summary = {
        "file": str(file.path),
        "bytes": sum(len(part.content) for part in file.parts),
        "shards": len(file.parts),
        "features": [bit.name for bit in file.parts[0].envelope.features],
        "arch": header["arch"],
        "parameters": sum(math.prod(entry.shape) for entry in trunk),
        "dtypes": dict(Counter(entry.dtype for entry in file.tensors.values())),
        "trunk_hash": hex64(file.trunk_hash),
        "genome": header.get("genome"),
        "masks": [mask.name for mask in file.masks],
        "skills": [
            {
                key: skill.get(key)
                for key in ("id", "kind", "status", "layers", "prompt_contract", "lookup")
            }
            | {"overrides": _overrides(header, skill["id"])}
            for skill in file.skills.values()
        ],
        "router": router and {"phi_layer": router_layer(header), "margin": router["margin"]},
        "encoder": header.get("encoder"),
        "lineage": header.get("lineage", []),
    }
    if tensor_prefix is not None:
        summary["tensors"] = [
            {"name": name, "dtype": e.dtype, "shape": list(e.shape), "bytes": e.nbytes}
            for name, e in file.tensors.items()
            if name.startswith(tensor_prefix)
        ]
    return summary


def _overrides(header: Json, skill_id: str) -> Json:
    """What was waived or loosened when the skill was last gated."""
    details = [e.get("detail") for e in header.get("lineage", []) if e["event"] == "skill_gated"]
    last = next(
        (d for d in reversed(details) if isinstance(d, dict) and d.get("id") == skill_id), {}
    )
    waived = {key: last[key] for key in _WAIVERS if key in last}
    return waived | (last["overrides"] if isinstance(last.get("overrides"), dict) else {})
