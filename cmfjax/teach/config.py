"""All the settings of a `teach` run in one flat list, as TOML and flags give them."""

import difflib
import re
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, create_model

from cmfjax._io.files import StrPath, read_bytes
from cmfjax._io.remote import Remote
from cmfjax.errors import InputError
from cmfjax.gates.checks.scorers import METRICS
from cmfjax.teach.methods.adoption import AdoptionSettings
from cmfjax.teach.methods.labels import LabelSettings
from cmfjax.teach.methods.lora import LoraSettings
from cmfjax.teach.settings import (
    DataSettings,
    GateSettings,
    RouterSettings,
    RunSettings,
    TeacherSettings,
)

_ID = re.compile(r"\w[\w-]{0,63}")
_SOURCES = ("model", "encoder")
_RESERVED_IDS = ("backbone", "none", "auto")


@dataclass(frozen=True, kw_only=True)
class TeachConfig(
    RunSettings,
    DataSettings,
    TeacherSettings,
    RouterSettings,
    GateSettings,
    LabelSettings,
    LoraSettings,
    AdoptionSettings,
):
    """The reference's page on settings describes each. None lets cmfjax choose."""

    method: Literal["auto", "ffn", "lora", "labels"] = "auto"

    def __post_init__(self) -> None:
        given = {name: str(v) if isinstance(v, Path) else v for name, v in vars(self).items()}
        try:
            vars(self).update(_shape().model_validate(given))
        except ValidationError as errors:
            error = errors.errors()[0]
            rule = error["msg"].replace("Input should", "must")
            rule = rule.replace("greater than or equal to", "at least")
            raise InputError(f"{error['loc'][0]} {rule}, not {error['input']!r}") from None
        if not _ID.fullmatch(self.id) or self.id in _RESERVED_IDS:
            raise InputError(
                f"the id {self.id!r} cannot be used: give up to 64 letters, digits, '_' or '-', "
                f"and none of {', '.join(_RESERVED_IDS)}"
            )
        if self.metric not in METRICS and ":" not in self.metric:
            raise InputError(
                f"metric must be {', '.join(METRICS)} or module:function, not {self.metric!r}"
            )
        if not Remote.of("teacher", self.teacher, self.teacher_model):
            if self.describe or self.write_prompts:
                raise InputError("--describe and --write-prompts need --teacher")
        elif self.write_prompts and not self.describe:
            raise InputError("--write-prompts needs --describe, to say what the prompts ask for")
        if self.steps and self.epochs:
            raise InputError("give steps or epochs, not both")

    @classmethod
    def load(
        cls, path: StrPath | None, overrides: Mapping[str, Any], **defaults: Any
    ) -> "TeachConfig":
        """Read a TOML file, whose paths are relative to it. Overrides that are not None win."""
        settings = {} if path is None else _read_toml(Path(path))
        settings |= {key: value for key, value in overrides.items() if value is not None}
        if "replace" in settings:
            settings.setdefault("id", settings["replace"])
        settings = defaults | settings
        for field in fields(cls):
            if field.default is MISSING and field.name not in settings:
                raise InputError(f"teach needs --{field.name}, or {field.name} in a config file")
        return cls(**settings)


@cache
def _shape() -> type[BaseModel]:
    kinds: dict[str, Any] = {field.name: (field.type, ...) for field in fields(TeachConfig)}
    return create_model("TeachConfig", **kinds)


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
            if kinds[key] in (Path, Path | None) or (key in _SOURCES and beside.exists()):
                value = beside
        settings[key] = value
    return settings
