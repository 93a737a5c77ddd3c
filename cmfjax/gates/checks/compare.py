"""G2: every request routed to the backbone gets the reference's logits, bit for bit."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cmfjax._io.files import Json, StrPath, read_json, read_json_object
from cmfjax.errors import InputError
from cmfjax.gates.dumps import Record, index_records, meta_path, read_logits


@dataclass(frozen=True)
class Run:
    """One side of a comparison."""

    name: str
    records: Sequence[Record]
    meta: Json


@dataclass(frozen=True)
class Difference:
    identical: bool
    largest: float

    @classmethod
    def between(cls, a: np.ndarray, b: np.ndarray) -> "Difference":
        changed = a.view(np.uint32) != b.view(np.uint32)
        with np.errstate(all="ignore"):
            largest = float(np.abs(a[changed] - b[changed]).max(initial=0))
        return cls(not changed.any(), np.inf if np.isnan(largest) else largest)


def logits_compare(a: StrPath, b: StrPath, only_indices: StrPath | None = None) -> Json:
    """Compare the candidate dump `b` with the reference `a`. The verdict is `g2_pass`."""

    def run(dump: StrPath) -> Run:
        meta = read_json_object(meta_path(dump)) if meta_path(dump).exists() else {}
        return Run(str(dump), index_records(dump), meta)

    def difference(in_a: Record, in_b: Record) -> Difference:
        return Difference.between(read_logits(a, in_a), read_logits(b, in_b))

    only = None if only_indices is None else _read_index_set(only_indices)
    return compare_runs(run(a), run(b), difference, only)


def _read_index_set(path: StrPath) -> Json:
    value = read_json(path)
    only = value if isinstance(value, dict) else {"indices": value}
    indices = only.get("indices")
    if not (
        isinstance(indices, list) and indices and all(type(i) is int and i >= 0 for i in indices)
    ):
        raise InputError(
            f'{path} must hold a non-empty list of record indices, or one under "indices"'
        )
    return only


def _refuse_other_paths(a: Run, b: Run, only: Json | None) -> None:
    """Across paths the comparison is undefined, which is an error and not a failed gate."""
    for key in ("path", "path_fingerprint"):
        if a.meta.get(key) and b.meta.get(key) and a.meta[key] != b.meta[key]:
            first, second = (run.meta.get("forward_path", run.meta[key]) for run in (a, b))
            raise InputError(
                f"{a.name} ran the forward path {first}, and {b.name} ran {second}; bit identity "
                "is defined on one path, so dump both with the same --rows on the same machine"
            )
    if len({run.meta.get("frame") for run in (a, b)} - {None}) > 1:
        raise InputError(
            f"{a.name} ran in the frame {a.meta['frame']}, and {b.name} in {b.meta['frame']}; "
            "dump both with the same --frame"
        )
    covered, dumped = (only or {}).get("max_tokens"), b.meta.get("tokens")
    if None not in (covered, dumped) and covered != dumped:
        raise InputError(f"the index set covers {covered} tokens and {b.name} {dumped}; match them")
    for run in (a, b):
        if only and only.get("path") and run.meta.get("path") != only["path"]:
            raise InputError(
                f"the index set was measured on the {only['path']} forward path, and {run.name} "
                f"records {run.meta.get('path', 'none')}; dump it again with no --rows"
            )


def compare_runs(
    a: Run, b: Run, difference: Callable[[Record, Record], Difference], only: Json | None = None
) -> Json:
    _refuse_other_paths(a, b, only)
    wanted = None if only is None else set(only["indices"])
    kept_a, kept_b = (
        [r for r in run.records if wanted is None or r.index in wanted] for run in (a, b)
    )
    in_a, in_b = ({record.index: record for record in kept} for kept in (kept_a, kept_b))
    common = sorted(in_a.keys() & in_b.keys())
    matched = {i: difference(in_a[i], in_b[i]) for i in common if in_a[i].shape == in_b[i].shape}
    results = {index: matched.get(index, Difference(False, 0.0)) for index in common}
    by_route = defaultdict(list)
    for index, result in results.items():
        by_route[in_b[index].route].append(result)
    per_route = {str(route): _tally(group) for route, group in sorted(by_route.items())}
    backbone, overall = _tally(by_route[0]), _tally(list(results.values()))

    # A table's answer carries the backbone's own logits, so only the sidecar shows the takeover.
    key_first = b.meta.get("key_first_indices")
    taken = [index for index in in_b if index in key_first] if isinstance(key_first, list) else []
    diverted = [i for i in taken if in_b[i].route and i in in_a and not in_a[i].route]
    faults = {
        "only_missing_in_a": len((wanted or set()) - in_a.keys()),
        "only_missing_in_b": len((wanted or set()) - in_b.keys()),
        "only_in_a": len(in_a) - len(common),
        "only_in_b": len(in_b) - len(common),
        "shape_mismatch": len(common) - len(matched),
        "b_backbone_missing_in_a": sum(not r.route and i not in in_a for i, r in in_b.items()),
        "b_backbone_reference_not_backbone": sum(
            not in_b[i].route and in_a[i].route > 0 for i in matched
        ),
        "a_backbone_b_key_first": len(diverted),
        "duplicate_indices_a": len(kept_a) - len(in_a),
        "duplicate_indices_b": len(kept_b) - len(in_b),
    }
    reference = a.meta.get("fingerprint")
    return faults | {
        "a": a.name,
        "b": b.name,
        "records_a": len(kept_a),
        "records_b": len(kept_b),
        "records_a_total": len(a.records),
        "records_b_total": len(b.records),
        "only_indices": None if wanted is None else len(wanted),
        "path_a": a.meta.get("path"),
        "path_b": b.meta.get("path"),
        "path_indices": only and only.get("path"),
        "forward_path": b.meta.get("forward_path"),
        "lookup_mode_b": b.meta.get("lookup_mode"),
        "growth_b": b.meta.get("growth"),
        "shell_b": b.meta.get("shell"),
        "matched": len(matched),
        "bit_identical": overall["bit_identical"],
        "max_abs_diff": overall["max_abs_diff"],
        "differing_indices": [index for index, result in results.items() if not result.identical],
        "per_route_b": per_route,
        "b_backbone_records": backbone["n"],
        "b_backbone_bit_identical": backbone["bit_identical"],
        "b_backbone_max_abs_diff": backbone["max_abs_diff"],
        "b_key_first_known": isinstance(key_first, list),
        "b_key_first_records": len(taken),
        "a_backbone_b_key_first_indices": diverted[:20],
        "reference_skills": list(reference.get("skills", []))
        if isinstance(reference, dict)
        else [],
        "fingerprint": b.meta.get("fingerprint"),
        "g2_pass": 0 < backbone["n"] == backbone["bit_identical"] and not any(faults.values()),
    }


def _tally(results: Sequence[Difference]) -> Json:
    return {
        "n": len(results),
        "bit_identical": sum(result.identical for result in results),
        "max_abs_diff": max((result.largest for result in results), default=0.0),
    }
