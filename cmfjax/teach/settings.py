"""The settings that every method shares, grouped by the part of a run that reads them.

One that has no flag is described here, and the others by their flags. None lets cmfjax choose.
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from cmfjax.data import Columns

Positive = Annotated[StrictInt, Field(ge=1)]
Index = Annotated[StrictInt, Field(ge=0)]
Number = Annotated[StrictFloat, Field(allow_inf_nan=False)]
Part = TypeVar("Part")


def part(settings: object, kind: type[Part]) -> Part:
    """Those of `settings` that `kind` lists, and no others."""
    listed: Any = kind
    return kind(**{field.name: getattr(settings, field.name) for field in fields(listed)})


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    model: str
    id: str
    out: Path
    replace: str | None = None
    encoder: str | None = None
    frame: Literal["template", "cmf-im-v1", "raw", "classic"] | None = None
    quant: str = "auto"
    """How a converted backbone is stored."""
    packed: StrictBool = False
    """Keep a quantised backbone packed in memory."""
    precision: Literal["f32", "bf16"] | None = None
    memory_limit: Annotated[Number, Field(gt=0)] | None = None
    reply_tokens: Positive = 24
    """The length of the backbone's replies that are retained."""
    seed: Index = 0


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    examples: Path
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
    thinking: StrictBool | None = None

    @property
    def columns(self) -> Columns:
        return Columns(self.prompt_column, self.response_column, encoding=self.encoding)


@dataclass(frozen=True, kw_only=True)
class TeacherSettings:
    teacher: str | None = None
    teacher_model: str | None = None
    describe: str | None = None
    write_prompts: Index | None = None
    teacher_calls: Index = 2000


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    phi_layer: Index | None = None
    """Make the router read this layer of the backbone."""
    router_rank: Positive | None = None
    """Of its descriptors. By default it is searched, like the margin."""
    router_margin: Annotated[Number, Field(ge=0)] | None = None
    """The lead over the backbone that a skill needs."""
    router_variants: StrictBool = True
    """Also fit on retyped prompts and chit-chat."""
    false_accept_bound: Annotated[Number, Field(gt=0, lt=1)] = 0.02
    min_recall: Annotated[Number, Field(gt=0, le=1)] | None = None


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    metric: str = "auto"
    min_score: Number | None = None
    allow_worse: StrictBool = False
    identity_tokens: Annotated[StrictInt, Field(ge=4)] = 4
    """How many generated tokens G2 covers on every prompt."""
