"""What `info` says about a file."""

import math
from collections import Counter

from cmfjax.cmf.directory import is_trunk
from cmfjax.cmf.hashing import hex64
from cmfjax.cmf.reader import CmfFile
from cmfjax.files import Json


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
            for skill in file.skills.values()
        ],
        "router": router and {"phi_layer": router["phi"]["layer"], "margin": router["margin"]},
        "lineage": header.get("lineage", []),
    }
    if tensor_prefix is not None:
        summary["tensors"] = [
            {"name": name, "dtype": e.dtype, "shape": list(e.shape), "bytes": e.nbytes}
            for name, e in file.tensors.items()
            if name.startswith(tensor_prefix)
        ]
    return summary
