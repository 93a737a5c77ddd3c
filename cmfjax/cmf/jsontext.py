"""Header JSON as stored, and in the canonical spelling that the trunk hash covers."""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from cmfjax.errors import FormatError

MAX_NESTING = 64
_U64_MAX = (1 << 64) - 1


class StoredFloat(float):
    """A float that remembers its spelling, because a sealed header must keep it."""

    token: str

    def __new__(cls, token: str | float) -> "StoredFloat":
        number = super().__new__(cls, token)
        number.token = str(token)
        if not math.isfinite(number):
            raise ValueError(f"the number {token!s:.40} is out of range")
        return number


def short_float32(value: float) -> float:
    """The float whose digits are the shortest that identify `value` in float32."""
    return float(str(np.float32(value)))


def short_float64(value: float) -> float:
    """`value` in 15 digits, which every JSON parser reads back alike."""
    return float(f"{value:.15g}")


def loads(data: bytes, what: str) -> Any:
    try:
        value = json.loads(data.decode(), parse_float=StoredFloat, parse_constant=StoredFloat)
        if b"\\ud" in data or b"\\uD" in data:
            json.dumps(value, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except RecursionError:
        raise FormatError(f"{what} is nested deeper than {MAX_NESTING} levels") from None
    except ValueError as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [item for item in level if isinstance(item, dict | list)]
        if not groups:
            return value
        level = [x for group in groups for x in (group.values() if type(group) is dict else group)]
    raise FormatError(f"{what} is nested deeper than {MAX_NESTING} levels")


def dumps(value: Any) -> bytes:
    """Compact JSON in which numbers that were read keep their spelling."""
    return _spell(value, _stored_token, sort=False).encode()


def canonical(value: Any) -> bytes:
    """What serde_json prints for `dumps(value)` after parsing it, with keys sorted."""
    return _spell(value, lambda x: _serde_print(_serde_parse(_stored_token(x))), sort=True).encode()


def _spell(value: Any, spell_float: Callable[[float], str], sort: bool) -> str:
    if isinstance(value, float):
        return spell_float(value)
    if isinstance(value, dict):
        keys = sorted(value) if sort else value
        members = (
            f"{json.dumps(str(key), ensure_ascii=False)}:{_spell(value[key], spell_float, sort)}"
            for key in keys
        )
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_spell(item, spell_float, sort) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def _stored_token(number: float) -> str:
    if isinstance(number, StoredFloat):
        return number.token
    return _serde_print(float(number)) if math.isfinite(number) else "null"


def _serde_print(number: float) -> str:
    decimal = Decimal(repr(number))
    if number == 0 or 1e-5 <= abs(number) < 1e16:
        return format(decimal, "f")
    return format(decimal.normalize(), "e")


def _serde_parse(token: str) -> float:
    """serde_json scales the digits, taken as one u64, by a power of ten: not always nearest."""
    if token == "null":
        raise FormatError("a sealed header cannot hold NaN or infinity")
    mantissa, _, power = token.lower().lstrip("-").partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits = (whole + fraction).lstrip("0") or "0"
    kept = digits[:20] if int(digits[:20]) <= _U64_MAX else digits[:19]
    exponent = max(int(power[:12] or 0) - len(fraction) + len(digits) - len(kept), -1000)
    number = float(int(kept))
    while exponent < -308:
        number, exponent = number / 1e308, exponent + 308
    scale = float(f"1e{min(abs(exponent), 308)}")
    number = number * scale if exponent >= 0 else number / scale
    return -number if token.startswith("-") else number
