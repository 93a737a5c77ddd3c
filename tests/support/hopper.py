"""Lowering and compiling for an H100 on a machine that has none."""

import os
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import jax
from jax.experimental import topologies

from cmfjax.kernels.dispatch import stand_in
from tests.support import peers

# What XLA would otherwise ask the driver: the H100 SXM's published limits.
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_350_000_000_000,
}

# Part of jit's cache key, so that no program is shared with the CPU's.
_pretending = jax.make_user_context(False)


@contextmanager
def shaped_for_gpu():
    """Programs take the shapes that they have on a GPU, whatever they then run on."""
    with _pretending(True), mock.patch.object(jax, "default_backend", lambda: "gpu"):
        yield


def lowered_for_cuda(function, *args):
    with stand_in("lower"):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels_in(function, *args):
    """The Mosaic calls in `function` once it is lowered for CUDA."""
    text = lowered_for_cuda(function, *args)
    return [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]


def require_compiler():
    found = find_spec("jax_cuda13_plugin") and os.environ.get("JAX_PLATFORMS")
    peers.require(found, "needs the CUDA compiler wheels: make test-kernels")


def compile_for_h100(function, *args, donated=(), options=None):
    limits = " ".join(f"{name}: {value}" for name, value in _LIMITS.items())
    capability = "cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }"
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100" '
        f"gpu_device_info {{ {capability} {limits} }}"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    there = jax.NamedSharding(jax.sharding.Mesh(topology.devices, ("gpu",)), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), args)
    return jax.jit(function, donate_argnums=donated).lower(*shapes).compile(options)
