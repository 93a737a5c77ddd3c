"""A forward path: all that two runs must share for their logits to be comparable bit for bit."""

import platform

import jax

from cmfjax._io.files import Json, sha256_json
from cmfjax.engine.shapes import default_rows
from cmfjax.engine.toolchain import describe_toolchain
from cmfjax.kernels.dispatch import picks_kernel
from cmfjax.model.nn.config import ModelConfig

# Raise this with any change to the engine's shapes or to the forward's arithmetic.
_REVISION = 6


def describe_path(config: ModelConfig, rows: int | None = None) -> Json:
    device = jax.devices()[0]
    kernels = ["paged_attention"] + ["int8_product", "int4_product"] * config.packed
    with config.applied():
        kernels = [name for name in kernels if picks_kernel(name)]
    description = {
        "precision": config.precision,
        "packed": config.packed,
        "backend": device.platform,
        "revision": _REVISION,
        "rows": rows or default_rows(),
        "device": device.device_kind,
        "machine": platform.machine(),
        "jax": jax.__version__,
        "kernels": kernels,
        "devices": config.layout.count,
    } | describe_toolchain(device)
    return description | {"fingerprint": sha256_json(description)[:16]}
