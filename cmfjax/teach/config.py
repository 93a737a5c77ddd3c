"""The settings of a `teach` run, from TOML and from flags."""

import difflib
import math
import re
import tomllib
import types
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from cmfjax.data import Columns
from cmfjax.errors import InputError
from cmfjax.files import StrPath, read_bytes

_ID = re.compile(r"\w[\w-]{0,63}")
_RESERVED_IDS = ("backbone", "none", "auto")
_AT_LEAST = {
    "steps": 1,
    "layers": 1,
    "batch_size": 1,
    "retention_batch_size": 1,
    "retention_weight": 0,
    "retention_prompts": 1,
    "anchors": 1,
    "reply_tokens": 1,
    "check_every": 1,
    "identity_tokens": 4,
    "phi_layer": 0,
    "router_rank": 1,
    "router_margin": 0,
    "seed": 0,
}


@dataclass(frozen=True, kw_only=True)
class TeachConfig:
    """`docs/teaching.md` describes each setting. None lets cmfjax choose."""

    model: str
    id: str
    examples: Path
    out: Path
    calibration_examples: Path | None = None
    gate_examples: Path | None = None
    general: Path | None = None
    general_gate: Path | None = None
    near_miss: Path | None = None
    prompt_column: str | None = None
    response_column: str | None = None
    exclude_general: tuple[str, ...] = ()
    system: str | None = None
    adapter: Path | None = None
    replace: str | None = None
    memory_limit: float | None = None
    quant: str = "auto"
    packed: bool = False

    steps: int | None = None
    learning_rate: float = 9e-4
    layers: int | None = None
    batch_size: int = 16
    retention_batch_size: int = 8
    retention_weight: float = 3.0
    retention_prompts: int | None = None
    reply_tokens: int = 24
    seed: int = 0

    anchors: int = 16
    check_every: int = 4
    retention_bound: float = -0.2
    drift_bound: float = 15.0

    phi_layer: int | None = None
    router_rank: int | None = None
    router_margin: float | None = None
    false_accept_bound: float = 0.02
    metric: str = "auto"
    identity_tokens: int = 4

    def __post_init__(self) -> None:
        for name, kind in typing.get_type_hints(TeachConfig).items():
            object.__setattr__(self, name, _convert(name, kind, getattr(self, name)))
        if not _ID.fullmatch(self.id) or self.id in _RESERVED_IDS:
            raise InputError(
                f"the id {self.id!r} cannot be used: give up to 64 letters, digits, '_' or '-', "
                f"and none of {', '.join(_RESERVED_IDS)}"
            )
        for name, least in _AT_LEAST.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{name} must be at least {least}, not {value}")
        allowed = {
            "learning_rate must be above 0": self.learning_rate > 0,
            "memory_limit must be above 0": self.memory_limit is None or self.memory_limit > 0,
            "drift_bound must be above 0": self.drift_bound > 0,
            "retention_bound must lie in [-1, 0]": -1 <= self.retention_bound <= 0,
            "false_accept_bound must lie in (0, 1)": 0 < self.false_accept_bound < 1,
            "metric must be auto, exact_match or loss": self.metric
            in ("auto", "exact_match", "loss"),
        }
        for rule, holds in allowed.items():
            if not holds:
                raise InputError(rule)

    @property
    def columns(self) -> Columns:
        return Columns(self.prompt_column, self.response_column)

    @classmethod
    def load(cls, path: StrPath | None, overrides: Mapping[str, Any]) -> "TeachConfig":
        """Read a TOML file, whose paths are relative to it. Overrides that are not None win."""
        settings = {} if path is None else _read_toml(Path(path))
        settings |= {key: value for key, value in overrides.items() if value is not None}
        if "replace" in settings:
            settings.setdefault("id", settings["replace"])
        for field in fields(cls):
            if field.default is MISSING and field.name not in settings:
                raise InputError(f"teach needs --{field.name}, or {field.name} in a config file")
        return cls(**settings)


def _options(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)


def _convert(name: str, kind: Any, value: Any) -> Any:
    wanted, *rest = _options(kind)
    if value is None and rest:
        return None
    if wanted in (Path, str) and isinstance(value, str | Path):
        return wanted(value)
    if wanted in (int, bool) and type(value) is wanted:
        return value
    if wanted is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if wanted == tuple[str, ...] and isinstance(value, list | tuple):
        return tuple(map(str, value))
    words = {
        Path: "a path",
        str: "text",
        int: "a whole number",
        float: "a finite number",
        bool: "true or false",
    }
    raise InputError(f"{name} must be {words.get(wanted, 'a list')}, not {value!r}")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        stored = tomllib.loads(read_bytes(path).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    kinds, settings = typing.get_type_hints(TeachConfig), {}
    for written, value in stored.items():
        key = written.replace("-", "_")
        if key not in kinds:
            [nearest] = difflib.get_close_matches(key, kinds, n=1, cutoff=0)
            raise InputError(f"{path}: unknown setting {written!r}; did you mean {nearest!r}?")
        if isinstance(value, str):
            beside = path.parent / Path(value).expanduser()
            if Path in _options(kinds[key]) or (key == "model" and beside.exists()):
                value = beside
        settings[key] = value
    return settings
