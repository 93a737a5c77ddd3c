"""Process-wide JAX settings. The command line may set them; the library never does."""

import os
from pathlib import Path

from cmfjax.cli.allocator import keep_freed_memory


def configure_jax() -> None:
    """Keep compiled programs between runs, unless the user has set up JAX's cache already."""
    keep_freed_memory()
    import jax

    if jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cmfjax" / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # a read-only home costs compile time and nothing else
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
