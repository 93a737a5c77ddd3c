"""Process-wide JAX settings. The command line may set them; the library never does."""

import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from cmfjax._io.files import private_folder
from cmfjax.cli.allocator import keep_freed_memory

_PROGRAM_BYTES = 1 << 30
_DAMAGED_PROGRAM = re.compile(r"Error reading persistent compilation cache entry for '([\w.<>-]+)'")
GPU_FLAGS = {
    "xla_gpu_deterministic_ops": True,
    # That stops autotuning, and untuned Triton products use tiles of 16 by 8. cuBLAS needs none.
    "xla_gpu_enable_triton_gemm": False,
    # Merging two products for cuBLAS copies both matrices on every call.
    "xla_gpu_dot_merger_threshold_mb": 0,
}


def configure_jax() -> None:
    """Make a GPU repeat its results, and keep compiled programs. The user's own settings win."""
    keep_freed_memory()
    if find_spec("jax_plugins"):  # where every GPU backend lives
        os.environ["XLA_FLAGS"] = with_gpu_flags(os.environ.get("XLA_FLAGS", ""))
    import jax

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if folder := cache_folder("xla"):
        trim(folder, _PROGRAM_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def trim(folder: Path, limit: int) -> None:
    """Remove what was read longest ago. JAX's own limit rereads the folder at each write."""
    with suppress(OSError):  # another process may be trimming too
        files = [(path, path.stat()) for path in folder.iterdir()]
        for path, found in sorted(files, key=lambda file: -file[1].st_atime):
            if (limit := limit - found.st_size) < 0:
                path.unlink()


def forget_damaged_program(warning: str) -> bool:
    """JAX compiles such a program again, but would keep the damaged file and warn for ever."""
    if (damaged := _DAMAGED_PROGRAM.match(warning)) and (folder := cache_folder("xla")):
        paths = [*folder.glob(f"{damaged[1]}-*")]
        for path in paths:
            path.unlink(missing_ok=True)
        return bool(paths)
    return False


def with_gpu_flags(given: str) -> str:
    """`XLA_FLAGS`, with those of ours that it does not set."""
    if given.strip()[:1] not in ("", "-"):  # XLA reads this as the name of a file of flags
        return given
    ours = [f"--{name}={value}".lower() for name, value in GPU_FLAGS.items() if name not in given]
    return " ".join([*ours, given]).strip()


def cache_folder(name: str) -> Path | None:
    """None under a read-only home, which costs time and nothing else."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cmfjax" / name
    with suppress(OSError):
        private_folder(folder)
    return folder if os.access(folder, os.W_OK) else None
