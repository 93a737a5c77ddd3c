"""The compiler flags and the libraries that can change a forward's bits on a device."""

import os
import re
from functools import cache
from importlib import metadata
from typing import Any

import jax
import jaxlib

from cmfjax._io.files import Json

_CUDA_LIBRARIES = re.compile(r"jax-cuda|nvidia-(cublas|cudnn|nccl|cuda-nvcc|nvvm)")


def describe_toolchain(device: Any) -> Json:
    """Only what is out of the ordinary, so a plain CPU's stored dumps stay comparable."""
    ours = (f"--xla_{device.platform}_", "--xla_backend_")
    given = (flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag.startswith(ours))
    # Of two settings of one flag, the last one counts.
    flags = sorted({flag.partition("=")[0]: flag for flag in given}.values())
    libraries = {} if jaxlib.__version__ == jax.__version__ else {"jaxlib": jaxlib.__version__}
    if device.platform == "gpu":
        libraries |= {"runtime": " ".join(device.client.platform_version.split())} | _cuda_wheels()
    return {key: value for key, value in (("xla_flags", flags), ("libraries", libraries)) if value}


@cache
def _cuda_wheels() -> dict[str, str]:
    found = {wheel.name.replace("_", "-"): wheel.version for wheel in metadata.distributions()}
    return {name: found[name] for name in sorted(found) if _CUDA_LIBRARIES.match(name)}
