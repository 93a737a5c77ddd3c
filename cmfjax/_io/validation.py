"""Checking stored JSON against a pydantic shape, with errors that name the place."""

from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from cmfjax.errors import FormatError

Count = Annotated[int, Field(ge=0, lt=1 << 64)]
OMITTED: Any = None
"""The default of a field that may be absent, but not null."""
_adapter = cache(TypeAdapter)


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


def check(shape: Any, value: object, where: str) -> Any:
    try:
        return _adapter(shape).validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
        place = where + "".join(f"[{p}]" if type(p) is int else f".{p}" for p in error["loc"])
        if error["type"] == "missing":
            raise FormatError("{} has no {!r}".format(*place.rsplit(".", 1))) from None
        raise FormatError(f"{place}: {error['msg']}, not {error['input']!r:.60}") from None
