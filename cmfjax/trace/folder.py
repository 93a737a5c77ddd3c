"""A trace on disk: `layer-N/STAGE.bin`, `STAGE.bin` for the whole model, and `trace.json`."""

import hashlib
import math
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from cmfjax._io.files import Json, StrPath, read_json_object, staging, write_json
from cmfjax.errors import FormatError, InputError
from cmfjax.trace.aprt import TensorFile, write_tensor
from cmfjax.trace.stages import canonical_name
from cmfjax.trace.taps import Capture, Key

SIDECAR, _VERSION = "trace.json", 1
_STAGE_NAME = re.compile(r"(?=.{1,200}$)\w[\w.-]*(/\w[\w.-]*)*")
_LAYER_FOLDER = re.compile(r"layer-([0-9]{1,10})")


@dataclass(frozen=True)
class StoredTrace:
    files: dict[Key, TensorFile]
    sidecar: Json
    shapes: dict[Key, tuple[int, ...]]
    """From the sidecar, in the order that the stages were computed."""

    def described(self, key: Key) -> Json:
        """What the sidecar says of a stage, if anything."""
        items = self.sidecar.get("stages", ())
        return next((i for i in items if (i["layer"], canonical_name(i["stage"])) == key), {})


def _relative_path(layer: int | None, stage: str) -> Path:
    if not _STAGE_NAME.fullmatch(stage):
        raise InputError(
            f"the stage name {stage!r} cannot be a file name; use letters, digits, _ and /"
        )
    return Path("" if layer is None else f"layer-{layer}") / f"{stage.replace('/', '+')}.bin"


def stage_of(path: Path) -> str:
    return canonical_name(path.stem.replace("+", "/"))


def _describe(key: Key, value: np.ndarray) -> Json:
    """If float32 cannot hold the values, a digest lets `diff` still tell whether they differ."""
    item = {"layer": key[0], "stage": key[1], "shape": list(value.shape), "dtype": str(value.dtype)}
    if not is_wide(item["dtype"]):
        return item
    with np.errstate(over="ignore", invalid="ignore"):
        stored = value.astype(np.float32)
        exact = np.array_equal(stored.astype(value.dtype), value, equal_nan=True)
    if exact:
        return item | {"exact": True}
    wide = value.astype("<f8" if value.dtype.kind == "f" else "<i8")
    return item | {"exact": False, "sha256": hashlib.sha256(wide.tobytes()).hexdigest()}


def is_wide(dtype: object) -> bool:
    return dtype in ("float64", "int32", "uint32", "int64", "uint64")


def check_destination(folder: StrPath, overwrite: bool) -> None:
    """Only an empty folder is filled, and only a trace is ever replaced."""
    folder = Path(folder)
    if folder.is_file():
        raise InputError(f"{folder} is a file; name a folder for the trace")
    contents = [path for path in folder.rglob("*") if not path.is_dir()]
    if any(path.suffix != ".bin" and path.name != SIDECAR for path in contents) or (
        contents and not (folder / SIDECAR).exists()
    ):
        raise InputError(
            f"{folder} holds files that cmfjax did not write; name a new or empty folder"
        )
    if contents and not overwrite:
        raise InputError(f"{folder} already holds a trace; name another folder or pass --force")


def save(
    captured: Capture,
    folder: StrPath,
    details: Mapping[str, object] | None = None,
    *,
    overwrite: bool = False,
) -> Json:
    """Write a capture as an APRT folder, and return its sidecar. `details` are added to that."""
    check_destination(folder, overwrite)
    folder, values = Path(folder), captured.values
    if not values:
        raise InputError("nothing was captured: no tap of the chosen stages and layers ran")
    sidecar = {
        "version": _VERSION,
        "backend": jax.default_backend(),
        "precision": captured.precision,
        **(details or {}),
        "stages": [_describe(key, value) for key, value in values.items()],
    }
    with staging(folder) as staged:
        for (layer, stage), value in values.items():
            path = staged / _relative_path(layer, stage)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_tensor(path, layer, value)
        write_json(staged / SIDECAR, sidecar)
        if not folder.exists():
            staged.rename(folder)
            return sidecar
        # The folder itself stays, since it may be a link or someone's working directory.
        for old in list(folder.iterdir()):
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        for new in list(staged.iterdir()):
            shutil.move(new, folder)
    return sidecar


def open_folder(folder: Path) -> StoredTrace:
    files: dict[Key, TensorFile] = {}
    for path in sorted([*folder.glob("*.bin"), *folder.glob("layer-*/*.bin")]):
        named = _LAYER_FOLDER.fullmatch(path.parent.name) if path.parent != folder else None
        if path.name.startswith(".") or (path.parent != folder and not named):
            continue
        file = TensorFile.open(path)
        if named and file.layer != int(named[1]):
            raise FormatError(
                f"{path}: its header says layer {file.layer}, and its folder {named[1]}"
            )
        files[file.layer, stage_of(path)] = file
    if not files:
        raise InputError(f"{folder} is empty of traces: it has no STAGE.bin or layer-N/STAGE.bin")
    if not (folder / SIDECAR).exists():
        return StoredTrace(files, {}, {})
    sidecar = read_json_object(folder / SIDECAR)
    if sidecar.get("version") != _VERSION:
        raise FormatError(
            f"{folder / SIDECAR} has version {sidecar.get('version')}, not {_VERSION}"
        )
    try:
        shapes = {
            (item["layer"], canonical_name(item["stage"])): tuple(map(int, item["shape"]))
            for item in sidecar["stages"]
        }
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{folder / SIDECAR} has a malformed list of stages: {error!r}") from None
    # A file that was replaced by hand keeps its place in the order, but not its old shape.
    for key in shapes.keys() & files.keys():
        if math.prod(shapes[key]) != files[key].count or min(shapes[key], default=0) < 0:
            shapes[key] = (files[key].count,)
    return StoredTrace(files, sidecar, shapes)
