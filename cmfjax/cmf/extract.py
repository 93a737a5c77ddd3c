"""Copying tensors out of a file as bare little-endian arrays."""

from pathlib import Path
from urllib.parse import quote

from cmfjax._io.files import Json, StrPath, explain_os_errors, publish, refuse_existing
from cmfjax.cmf.encode import encode
from cmfjax.cmf.reader import CmfFile
from cmfjax.errors import InputError


def extract(
    file: CmfFile, name: str, out: StrPath, dtype: str, as_prefix: bool, overwrite: bool
) -> list[Json]:
    """Write one tensor to the file `out`, or all that start with `name` into the folder `out`."""
    if dtype not in ("f32", "bf16", "raw"):
        raise InputError(f"unknown dtype {dtype!r}; choose f32, bf16 or raw")
    targets = {name: Path(out)}
    if as_prefix:
        # Quoting keeps a name with a slash in it from becoming a path.
        targets = {
            n: Path(out) / f"{quote(n, safe='')}.bin" for n in file.tensors if n.startswith(name)
        }
        if not targets:
            raise InputError(f"{file.path} has no tensor whose name starts with {name!r}")
        with explain_os_errors("create", out):
            Path(out).mkdir(parents=True, exist_ok=True)
    for path in targets.values():
        refuse_existing(path, overwrite, [part.path for part in file.parts])
    for tensor, path in targets.items():
        data = file.raw(tensor) if dtype == "raw" else encode(dtype, file.dequantize(tensor))
        with publish(path, shared=True) as stream:
            stream.write(data.data)
    return [
        {
            "name": n,
            "dtype": file.tensors[n].dtype,
            "shape": list(file.tensors[n].shape),
            "out": str(path),
        }
        for n, path in targets.items()
    ]
