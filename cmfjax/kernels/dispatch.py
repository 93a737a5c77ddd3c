"""Choosing between a kernel and its reference."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp

from cmfjax.errors import InputError, UnsupportedError

Impl: TypeAlias = Literal["auto", "xla", "pallas"]
RECORDED = Path(__file__).with_name("recorded.json")
"""For each compute capability, the kernels that a run on it showed correct and faster."""
_VARIABLE = "CMFJAX_KERNELS"
_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

# Both are part of jit's cache key, so that a function is traced again when they change.
_asked = jax.make_user_context(os.environ.get(_VARIABLE) or "auto")
stand_in = jax.make_user_context(None)
"""For checks with no GPU: kernels run under `stand_in("interpret")`, and trace under "lower"."""


def _checked(impl: Impl, source: str) -> Impl:
    if impl not in get_args(Impl):
        raise InputError(f"{source} must be auto, xla or pallas, not {impl!r}")
    return impl


@contextmanager
def use(impl: Impl) -> Iterator[None]:
    """Make `impl` the choice of every call in this thread that leaves it at `auto`."""
    with _asked(_checked(impl, "the kernel choice")):
        yield


def default_impl() -> Impl:
    """What `use` chose, or else the environment."""
    return _checked(_asked.value, _VARIABLE)


def capability() -> str | None:
    """The compute capability of the default device, such as `9.0`, if it is an NVIDIA GPU."""
    name = str(getattr(jax.devices()[0], "compute_capability", ""))
    return name if name[:1].isdigit() else None


@cache
def _proven(generation: str | None) -> frozenset[str]:
    run = json.loads(RECORDED.read_text())["runs"].get(generation, {})
    return frozenset(run.get("kernels", ()))


def picks_kernel(name: str, impl: Impl = "auto", fits: bool = True) -> bool:
    """Whether the kernel `name` runs. Operands that it does not fit go to the reference."""
    choice = default_impl() if impl == "auto" else _checked(impl, "impl")
    if choice == "auto":
        return fits and name in _proven(capability())
    if choice == "pallas" and stand_in.value is None and float(capability() or 0) < 9:
        raise UnsupportedError(
            "the Pallas kernels need an NVIDIA GPU of compute capability 9.0 or more, but the "
            f"device is {jax.devices()[0].device_kind}; choose auto or xla"
        )
    return fits and choice == "pallas"


def takes(*arrays: jax.Array) -> bool:
    """Kernels compute in float32, so they leave float64 to the reference, and empty arrays too."""
    return all(array.size and array.dtype in _KERNEL_DTYPES for array in arrays)
