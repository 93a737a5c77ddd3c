"""Teach a model a new skill in JAX and prove what it left unchanged.

Subpackages load on first use, so that importing `cmfjax` costs nothing and sets no JAX flag.
"""

import importlib
import importlib.util
from types import ModuleType

from cmfjax.errors import CmfjaxError

__version__ = "0.3.0"
__all__ = ["CmfjaxError"]


def __getattr__(name: str) -> ModuleType:
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
