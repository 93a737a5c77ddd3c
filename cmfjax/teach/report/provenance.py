"""Where a run's model came from, and how often its gate prompts have been used."""

from contextlib import suppress
from pathlib import Path

from cmfjax import cmf
from cmfjax._io.files import Json, read_json_object, sha256_file, sha256_json
from cmfjax.errors import InputError
from cmfjax.model.hf.checkpoint import Checkpoint

_USE_KEYS = ("prompt_set", "judged_candidates")


def model_hashes(model: str, base: cmf.CmfFile | None) -> dict[str, str]:
    """SHA-256 of the input's files by name, and of a checkpoint's settings and tokenizer."""
    if base is not None:
        return {base.path.name: sha256_file(base.path)}
    source = Checkpoint.open(model)
    weights = sorted({tensor.file for tensor in source.tensors.values()})
    settings = sha256_json([source.arch, source.tokenizer_config, source.tokenizer.hex()])
    return {path.name: sha256_file(path) for path in weights} | {"settings": settings}


def gate_uses(measured: Json, folder: Path) -> Json:
    """For each gate set, every candidate that it has judged, as `uses` of them.

    The model's lineage knows those that it descends from. Attempts that were thrown away are known
    by their reports, if these lie in `folder`.
    """
    reports = {
        "general_gate": measured["gates"]["g3_false_accepts"],
        "gate": measured["gates"]["g3_recall"],
        "near_miss_gate": measured["near_misses"],
    } | {f"gate of {name}": report for name, report in measured["earlier_skills"].items()}
    known = [tuple(map(report.get, _USE_KEYS)) for report in reports.values() if report]
    for path in folder.glob("*.report.json"):
        with suppress(InputError, KeyError, AttributeError):  # not a report of ours
            stored = read_json_object(path)["gate_uses"].values()
            known += [(use["prompt_set"], use["judged_candidates"]) for use in stored]

    def uses_of(prompt_set: str) -> Json:
        judged = sorted({each for name, listed in known if name == prompt_set for each in listed})
        return {"prompt_set": prompt_set, "judged_candidates": judged, "uses": len(judged)}

    return {name: uses_of(report["prompt_set"]) for name, report in reports.items() if report}
