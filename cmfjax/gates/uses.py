"""How often a gate set has been used. Each look at it lets a lucky candidate through more easily.

A use is one set of prompts measured on one candidate, so repeating a measurement adds none.
"""

from collections.abc import Iterable

from cmfjax._io.files import Json, sha256_json
from cmfjax.data import Row


def set_digest(rows: Iterable[Row]) -> str:
    """Names a set of prompts, whatever their order and spelling."""
    return sha256_json(sorted({row.digest for row in rows}))


def uses_in(reports: Iterable[Json]) -> dict[str, str]:
    """For a lineage event: which candidate each set was measured on."""
    return {
        report["prompt_set"]: candidate_digest(report.get("fingerprint"))
        for report in reports
        if isinstance(report.get("prompt_set"), str)
    }


def candidate_digest(fingerprint: object) -> str:
    return sha256_json(fingerprint)[:16]


def recorded_uses(events: Iterable[Json]) -> Iterable[tuple[str, str]]:
    """The sets and candidates that lineage `events` hold."""
    for event in events:
        detail = event.get("detail")
        if isinstance(detail, dict) and isinstance(detail.get("gate_sets"), dict):
            yield from ((name, str(used_on)) for name, used_on in detail["gate_sets"].items())


def judged_candidates(header: Json, prompt_set: str, fingerprint: Json) -> list[str]:
    """Every candidate that the set has judged in this file, the present one included."""
    uses = recorded_uses(header.get("lineage", []))
    earlier = {used_on for name, used_on in uses if name == prompt_set}
    return sorted(earlier | {candidate_digest(fingerprint)})
