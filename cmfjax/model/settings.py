"""Every run-time choice that can change a result, as one frozen value.

This is the only module that reads them from context managers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from cmfjax import devices
from cmfjax._io.files import Json
from cmfjax.cmf.kinds.experts import Growth
from cmfjax.errors import InputError
from cmfjax.kernels.dispatch import Impl, default_impl

BF16 = "BF16_BF16_F32"
"""JAX's name for products of bfloat16 operands that are summed in float32."""
_ACTIVE_EXPERTS = Growth()
_precision = ContextVar("precision", default="highest")
_record_choices: ContextVar[Json] = ContextVar("record_choices")


@contextmanager
def bf16_compute() -> Iterator[None]:
    """Models loaded in this block hold and multiply matrices in bfloat16. Sums stay float32."""
    with computing_in("bf16"):
        yield


@contextmanager
def computing_in(name: str | None) -> Iterator[None]:
    """`f32` or `bf16`, as users name them. None keeps the caller's."""
    if name not in (None, "f32", "bf16"):
        raise InputError(f"unknown precision {name!r}; choose f32 or bf16")
    token = _precision.set({None: _precision.get(), "f32": "highest", "bf16": BF16}[name])
    try:
        yield
    finally:
        _precision.reset(token)


@contextmanager
def running_records(**defaults: Any) -> Iterator[None]:
    """Defaults of `growth`, `shell`, `lookup_mode` and `novelty_limit`. No gate reads them."""
    token = _record_choices.set(defaults)
    try:
        yield
    finally:
        _record_choices.reset(token)


@dataclass(frozen=True)
class Settings:
    precision: str = "highest"
    packed: bool = False
    kernels: Impl = "auto"
    layout: devices.Layout = devices.ONE_DEVICE
    growth: Growth = _ACTIVE_EXPERTS
    lookup_mode: str = "answer"
    novelty_limit: float = 0.30
    """The largest error that an uncalibrated legacy router accepts."""

    def __post_init__(self) -> None:
        if self.lookup_mode not in ("answer", "context", "off"):
            raise InputError(
                f"unknown lookup mode {self.lookup_mode!r}; choose answer, context or off"
            )

    @classmethod
    def for_gates(cls, packed: bool = False) -> "Settings":
        """The caller's arithmetic, with every active record running as it was stored."""
        return cls(_precision.get(), packed, default_impl(), devices.current())

    @classmethod
    def resolve(
        cls, packed: bool = False, growth: str | None = None, lookup_mode: str | None = None
    ) -> "Settings":
        """For running a file: the arguments, then what `running_records` chose."""
        usual = _record_choices.get({})
        growth = (growth or usual.get("growth", cls.growth.mode)).strip().lower()
        mode = (lookup_mode or usual.get("lookup_mode", cls.lookup_mode)).strip().lower()
        return replace(
            cls.for_gates(packed),
            growth=Growth(growth, usual.get("shell", cls.growth.shell)),
            lookup_mode="off" if mode == "none" else mode,
            novelty_limit=usual.get("novelty_limit", cls.novelty_limit),
        )

    def to_json(self) -> Json:
        layout = [self.layout.count, self.layout.shard_weights]
        return vars(self) | {"layout": layout, "growth": vars(self.growth)}
