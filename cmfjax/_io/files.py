"""Reading and publishing files so that a failure never leaves half of one."""

import glob
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeAlias

import portalocker
import psutil

from cmfjax.errors import InputError, LockedError

StrPath: TypeAlias = str | os.PathLike[str]
Json: TypeAlias = dict[str, Any]


@contextmanager
def explain_os_errors(action: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {action} {path}: {error.strerror or error}") from error


def refuse_existing(path: StrPath, overwrite: bool, inputs: Iterable[StrPath | None] = ()) -> None:
    """Check, before any long work, that `path` can become an output file made from `inputs`."""
    path = Path(path)
    for source in map(Path, filter(None, inputs)):
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(
                f"{path} is also an input, and would be destroyed; choose another name"
            )
    if path.is_dir():
        raise InputError(f"{path} is a folder; name an output file")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} already exists; choose another name or pass --force")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")


@contextmanager
def publish(path: StrPath, shared: bool = False) -> Iterator[BinaryIO]:
    """Write beside `path`, and rename into place only once the whole file is on disk.

    Most outputs hold users' prompts, so only the owner can read one that is not `shared`.
    """
    path = Path(path)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    _remove_abandoned(path)
    try:
        with explain_os_errors("write", path):
            partial.unlink(missing_ok=True)
            partial.touch(0o666 if shared else 0o600, exist_ok=False)
            with partial.open("w+b") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):  # a read-only disk refuses even this
            partial.unlink()


def private_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid == os.getuid():
        folder.chmod(0o700)


def publish_copy(source: Path, folder: Path) -> Path:
    with publish(folder / source.name) as stream, source.open("rb") as original:
        shutil.copyfileobj(original, stream)
    return folder / source.name


def _remove_abandoned(output: Path) -> None:
    """What a killed process had written of this output."""
    for path in output.parent.glob(f"{glob.escape(output.name)}.*.partial"):
        writer = re.search(r"\.([0-9]{1,9})\.partial$", path.name)
        if writer and not psutil.pid_exists(int(writer[1])):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A path on the file system of `destination`, to build it at. What is left there is removed."""
    parent = destination.resolve().parent
    with explain_os_errors("write", destination):
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent / destination.name)
        ends = f".{os.getpid()}.partial", f"{destination.name}."
        with tempfile.TemporaryDirectory(*ends, parent) as scratch:
            yield Path(scratch) / destination.resolve().name


@contextmanager
def exclusive(stream: IO[Any], if_busy: str) -> Iterator[None]:
    """Hold the lock on an open file, or raise `LockedError(if_busy)` without waiting.

    On POSIX this is `flock`, which is the lock that cortiq takes.
    """
    try:
        portalocker.lock(stream, portalocker.LOCK_EX | portalocker.LOCK_NB)
    except portalocker.AlreadyLocked:
        raise LockedError(if_busy) from None
    try:
        yield
    finally:
        # A memory map shares the open file, so closing it would not release the lock.
        portalocker.unlock(stream)


def read_bytes(path: StrPath) -> bytes:
    with explain_os_errors("read", path):
        return Path(path).read_bytes()


def read_text(path: StrPath, encoding: str | None = None) -> str:
    return decode_text(read_bytes(path), path, encoding)


def decode_text(data: bytes, source: StrPath, encoding: str | None = None) -> str:
    """UTF-8 or UTF-16 unless told otherwise, with every kind of line ending as a newline."""
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise InputError(f"--encoding: {encoding!r} is no text encoding, as cp1252 is") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{source} line {line}: not {encoding or 'UTF-8'}; save the file as UTF-8, or name "
            "its encoding with --encoding (Excel's is often cp1252)"
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: StrPath) -> Any:
    data = read_bytes(path)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def read_json_object(path: StrPath) -> Json:
    value = read_json(path)
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def finite_json(value: Any) -> Any:
    """Replace NaN and infinities, which JSON cannot spell, with null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    return value


def write_json(path: StrPath, value: Any) -> None:
    with publish(path) as stream:
        stream.write(json.dumps(finite_json(value), indent=1, ensure_ascii=False).encode() + b"\n")


def model_stem(path: Path) -> str:
    """The name that a model's report and sidecar begin with. Only `.cmf` is an extension."""
    return path.name.removesuffix(".cmf")


def sha256_file(path: StrPath) -> str:
    with explain_os_errors("read", path), Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def sha256_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
