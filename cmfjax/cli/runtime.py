"""Process-wide JAX settings. The command line may set them; the library never does."""

import os
from contextlib import suppress
from pathlib import Path

from cmfjax.cli.allocator import keep_freed_memory


def configure_jax() -> None:
    """Keep compiled programs between runs, unless the user has set up JAX's cache already."""
    keep_freed_memory()
    import jax

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if folder := cache_folder("xla"):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def cache_folder(name: str) -> Path | None:
    """None under a read-only home, which costs time and nothing else."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cmfjax" / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None
