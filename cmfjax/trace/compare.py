"""Finding the first stage at which two traces differ."""

import itertools
import math
import operator
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cmfjax._io.files import Json, StrPath
from cmfjax.errors import InputError
from cmfjax.trace.aprt import TensorFile
from cmfjax.trace.folder import StoredTrace, is_wide, open_folder, stage_of
from cmfjax.trace.stages import EXACT_STAGES, STAGES, parse_stages
from cmfjax.trace.statistics import Tolerance, compare_tensors
from cmfjax.trace.taps import Key

_COMPARED_DETAILS = ("token_ids", "precision", "backend")
_MISSING = ("missing_in_a", "missing_in_b")


def diff(
    a: StrPath,
    b: StrPath,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    stages: str | None = None,
) -> Json:
    """Compare two APRT files or two folders, with `a` as the reference. Memory stays flat.

    Values must have the same bits, unless a tolerance is given: then |a - b| <= atol + rtol * |a|.
    `stages` is a comma-separated list to compare, in place of all that either side has.

    Returns:
        `stages`, in computation order, and `first_divergence`: the first of them whose values,
        length or shape differ, else the first that one side lacks, else None.
    """
    if not all(limit is None or 0 <= limit < math.inf for limit in (atol, rtol)):
        raise InputError("a tolerance must be finite and not negative")
    tolerance = None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)
    first, second = _open_pair(Path(a), Path(b))
    keys = _computation_order(first, second)
    if stages is not None:
        wanted = parse_stages(stages, tuple(dict.fromkeys(stage for _, stage in keys)))
        keys = [key for key in keys if key[1] in wanted]
    rows = [_compare_stage(key, first, second, tolerance) for key in keys]
    divergent = sorted(
        (row for row in rows if row["status"] != "equal"), key=lambda r: r["status"] in _MISSING
    )
    return {
        "a": str(a),
        "b": str(b),
        "tolerance": tolerance and {"atol": tolerance.atol, "rtol": tolerance.rtol},
        "equal": not divergent,
        "first_divergence": next(iter(divergent), None),
        "notes": [*_notes(first.sidecar, second.sidecar), *_rounding_notes(rows, first, second)],
        "stages": rows,
    }


def _open_pair(a: Path, b: Path) -> tuple[StoredTrace, StoredTrace]:
    for path in (a, b):
        if not path.exists():
            raise InputError(f"{path} does not exist")
    if a.is_dir() != b.is_dir():
        raise InputError(f"give two files or two folders; of {a} and {b}, one is each")
    if a.is_dir():
        return open_folder(a), open_folder(b)
    first, second = TensorFile.open(a), TensorFile.open(b)
    key = (first.layer, stage_of(a))
    return StoredTrace({key: first}, {}, {}), StoredTrace({key: second}, {}, {})


def _computation_order(first: StoredTrace, second: StoredTrace) -> list[Key]:
    """The standard order for a transformer's stages; for any others, the order they ran in."""
    keys = {*first.files, *second.files, *first.shapes, *second.shapes}

    def standard(key: Key) -> tuple[float, int, str]:
        layer, stage = key
        place = STAGES.index(stage) if stage in STAGES else len(STAGES)
        whole_model = -1 if stage == "embedding" else math.inf
        return whole_model if layer is None else layer, place, stage

    ordered = sorted(keys, key=standard)
    if all(stage in STAGES for _, stage in keys):
        return ordered
    recorded = sorted((first.shapes, second.shapes), key=len, reverse=True)
    return list(dict.fromkeys([*recorded[0], *recorded[1], *ordered]))


def _compare_stage(
    key: Key, first: StoredTrace, second: StoredTrace, tolerance: Tolerance | None
) -> Json:
    a, b = first.files.get(key), second.files.get(key)
    shape = first.shapes.get(key, second.shapes.get(key))
    row = {"layer": key[0], "stage": key[1], "count_a": a and a.count, "count_b": b and b.count}
    if a is None or b is None:
        return row | {"status": _MISSING[a is not None]}
    if a.count != b.count:
        return row | {"status": "different_length"}
    tolerance = None if key[1] in EXACT_STAGES else tolerance
    measured = compare_tensors(a, b, tolerance)
    if measured["worst"] and shape:
        measured["worst"]["position"] = list(
            map(int, np.unravel_index(measured["worst"]["index"], shape))
        )
    shapes = first.shapes.get(key), second.shapes.get(key)
    if shapes[0] and shapes[1] and not _same_layout(shapes[0], shapes[1]):
        both = {"shape_a": [*shapes[0]], "shape_b": [*shapes[1]]}
        return row | {"status": "different_shape"} | both | measured
    status = (
        "different"
        if measured["differing"]
        else "equal"
        if a.layer == b.layer
        else "different_layer"
    )
    exact = [side.described(key) for side in (first, second)]
    known = all("exact" in item or not is_wide(item.get("dtype")) for item in exact) and all(exact)
    if status == "equal" and tolerance is None and known:
        same = exact[0].get("sha256") == exact[1].get("sha256")
        status = status if same else "different_beyond_float32"
    return row | {"status": status} | measured


def _same_layout(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether one shape only merges axes of the other, as a port may do with heads."""
    first, second = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (a, b))
    return first <= second or second <= first


def _rounding_notes(rows: list[Json], first: StoredTrace, second: StoredTrace) -> Iterable[str]:
    for row in rows:
        items = [side.described((row["layer"], row["stage"])) for side in (first, second)]
        rounded = [i for i in items if is_wide(i.get("dtype")) and not i.get("exact")]
        proven = all("sha256" in i for i in items) and items[0]["sha256"] == items[1]["sha256"]
        if row["status"] == "equal" and rounded and not proven and row["stage"] not in EXACT_STAGES:
            yield (
                f"{describe_place(row)} was {rounded[0]['dtype']} and is stored as float32, which "
                "cannot tell close values apart"
            )


def _notes(first: Json, second: Json) -> Iterable[str]:
    for name in _COMPARED_DETAILS:
        if name in first and name in second and first[name] != second[name]:
            values = "" if name == "token_ids" else f": {first[name]} and {second[name]}"
            yield f"the traces differ in {name}{values}"
    for side, sidecar in (("a", first), ("b", second)):
        if sidecar.get("capture_changed_logits"):
            amount = sidecar.get("capture_max_abs_diff")
            yield f"capturing changed the logits of {side}, by {amount}"


def describe_place(row: Json) -> str:
    return row["stage"] if row["layer"] is None else f"layer {row['layer']}, {row['stage']}"
