"""The settings of a `teach` run, from TOML and from flags."""

import dataclasses
import difflib
import re
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, StrictFloat, StrictInt, TypeAdapter, ValidationError

from cmfjax.data import Columns
from cmfjax.errors import InputError
from cmfjax.files import StrPath, read_bytes

_ID = re.compile(r"\w[\w-]{0,63}")
_RESERVED_IDS = ("backbone", "none", "auto")
_Positive = Annotated[StrictInt, Field(ge=1)]
_Index = Annotated[StrictInt, Field(ge=0)]
_Number = Annotated[StrictFloat, Field(allow_inf_nan=False)]


class _Default:
    """Marks a number that the user did not choose, so that a method may take another."""


class _DefaultInt(_Default, int):
    pass


class _DefaultFloat(_Default, float):
    pass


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
    encoding: str | None = None
    exclude_general: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = ()
    system: str | None = None
    frame: Literal["template", "cmf-im-v1", "raw", "classic"] | None = None
    thinking: StrictBool | None = None
    adapter: Path | None = None
    replace: str | None = None
    memory_limit: Annotated[_Number, Field(gt=0)] | None = None
    quant: str = "auto"
    packed: StrictBool = False
    precision: Literal["f32", "bf16"] | None = None

    method: Literal["auto", "ffn", "lora", "labels"] = "ffn"
    steps: _Positive | None = None
    epochs: Annotated[_Number, Field(gt=0)] | None = None
    max_minutes: Annotated[_Number, Field(gt=0)] | None = None
    rank: _Positive | None = None
    learning_rate: Annotated[_Number, Field(gt=0)] = _DefaultFloat(9e-4)
    layers: _Positive | None = None
    batch_size: _Positive = _DefaultInt(16)
    retention_batch_size: _Positive = _DefaultInt(8)
    retention_weight: Annotated[_Number, Field(ge=0)] = _DefaultFloat(3.0)
    retention_prompts: _Positive | None = None
    reply_tokens: _Positive = 24
    seed: _Index = 0

    anchors: _Positive = _DefaultInt(16)
    check_every: _Positive = _DefaultInt(4)
    retention_bound: Annotated[_Number, Field(ge=-1, le=0)] = _DefaultFloat(-0.2)
    drift_bound: Annotated[_Number, Field(gt=0)] = _DefaultFloat(15.0)

    phi_layer: _Index | None = None
    router_rank: _Positive | None = None
    router_margin: Annotated[_Number, Field(ge=0)] | None = None
    router_variants: StrictBool = True
    false_accept_bound: Annotated[_Number, Field(gt=0, lt=1)] = 0.02
    metric: Literal["auto", "labels", "exact_match", "json", "chrf", "loss"] = "auto"
    min_score: _Number | None = None
    min_precision: Annotated[_Number, Field(gt=0, lt=1)] | None = None
    decline_share: Annotated[_Number, Field(ge=0, lt=0.1)] | None = None
    allow_worse: StrictBool = False
    identity_tokens: Annotated[StrictInt, Field(ge=4)] = 4

    def __post_init__(self) -> None:
        for name, adapter in _adapters().items():
            if isinstance(value := getattr(self, name), _Default):
                continue
            try:
                checked = adapter.validate_python(str(value) if isinstance(value, Path) else value)
            except ValidationError as error:
                rule = error.errors()[0]["msg"].replace("Input should", "must")
                rule = rule.replace("greater than or equal to", "at least")
                raise InputError(f"{name} {rule}, not {value!r}") from None
            object.__setattr__(self, name, checked)
        if not _ID.fullmatch(self.id) or self.id in _RESERVED_IDS:
            raise InputError(
                f"the id {self.id!r} cannot be used: give up to 64 letters, digits, '_' or '-', "
                f"and none of {', '.join(_RESERVED_IDS)}"
            )
        if self.steps and self.epochs:
            raise InputError("give steps or epochs, not both")

    def _with_defaults(self, **defaults: Any) -> "TeachConfig":
        """With `defaults` in place of the numbers that the user left alone."""
        unset = {k: v for k, v in defaults.items() if isinstance(getattr(self, k), _Default)}
        return dataclasses.replace(self, **unset)

    @property
    def columns(self) -> Columns:
        return Columns(self.prompt_column, self.response_column, encoding=self.encoding)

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


@cache
def _adapters() -> dict[str, TypeAdapter]:
    return {name: TypeAdapter(kind) for name, kind in TeachConfig.__annotations__.items()}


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
            if kinds[key] in (Path, Path | None) or (key == "model" and beside.exists()):
                value = beside
        settings[key] = value
    return settings
