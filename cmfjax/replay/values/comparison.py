"""JSON values as the scheduler sees them: `1`, `1.0` and `true` all differ."""

import json
from typing import Any, NamedTuple

canonical = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, check_circular=False
).encode
_SCALARS = frozenset({str, int, float, bool, type(None)})


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


class Difference(NamedTuple):
    field: str
    stored: Any
    replayed: Any


def is_count(value: Any, bits: int = 64) -> bool:
    return type(value) is int and 0 <= value < 1 << bits


def preview(value: Any) -> str:
    text = repr(value) if value is ABSENT else canonical(value)
    return text if len(text) <= 80 else text[:77] + "..."


def same_types(a: Any, b: Any) -> bool:
    """For two values that are equal under `==`, which takes 1 for 1.0 and for true."""
    if not isinstance(a, dict | list):
        return type(a) is type(b)
    ours, theirs = (a.values(), [*map(b.get, a)]) if isinstance(a, dict) else (a, b)
    kinds = [*map(type, ours)]
    if not _SCALARS.issuperset(kinds):
        return all(map(same_types, ours, theirs))
    return kinds == [*map(type, theirs)]


def first_difference(stored: Any, replayed: Any, field: str = "") -> Difference | None:
    if isinstance(stored, dict) and isinstance(replayed, dict):
        parts = [
            (stored.get(key, ABSENT), replayed.get(key, ABSENT), f"{field}.{key}" if field else key)
            for key in replayed | stored
        ]
    elif isinstance(stored, list) and isinstance(replayed, list) and len(stored) == len(replayed):
        parts = [(item, replayed[i], f"{field}[{i}]") for i, item in enumerate(stored)]
    elif type(stored) is type(replayed) and stored == replayed:
        return None
    else:
        return Difference(field, stored, replayed)
    return next(filter(None, (first_difference(*part) for part in parts)), None)
