"""cortiq's environment variables. The library reads none of them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cmfjax.errors import InputError

_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "CMF_GROWTH": ("growth", str),
    "CMF_GROWTH_SHELL": ("shell", lambda text: text.strip().lower() not in ("off", "0")),
    "CMF_LOOKUP_MODE": ("lookup_mode", str),
    "CMF_OOD_TAU": ("novelty_limit", float),
}


def cortiq_variables() -> AbstractContextManager[None]:
    chosen: dict[str, Any] = {}
    for variable, (name, parse) in _VARIABLES.items():
        try:
            chosen |= {name: parse(text)} if (text := os.environ.get(variable)) else {}
        except ValueError:
            raise InputError(f"{variable} must be a number") from None
    if not chosen:  # so that most commands need not import JAX
        return nullcontext()
    from cmfjax.model.settings import running_records

    return running_records(**chosen)
