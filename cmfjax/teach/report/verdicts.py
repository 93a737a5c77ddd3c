"""Gate results in words: what each showed, the claim that follows, and what to try next."""

from collections.abc import Mapping

from cmfjax._io.files import Json
from cmfjax.gates.gate import Result
from cmfjax.gates.table import FALSE_ACCEPTS, G1, G2

GUARD_ADVICE = (
    "Lower --learning-rate. If general replies were not retained, raise retention_weight instead, "
    "or widen retention_bound."
)
TUNING_ADVICE = "Lower tuning_rate, or leave out --tune-encoder."


def verdicts(results: Mapping[str, Result], earlier_skills: Mapping[str, Result]) -> list[Json]:
    owned = [(result, "") for result in results.values()]
    owned += [(result, f" of {name}") for name, result in earlier_skills.items()]
    return [
        {
            "gate": r.gate.title + owner,
            "title": (r.gate.headline or r.gate.title) + owner,
            "pass": r.passed,
            "evidence": r.evidence,
            "advice": r.advice,
        }
        for r, owner in owned
    ]


def is_unchanged(results: Mapping[str, Result]) -> bool:
    return results[G1.name].passed and results[G2.name].passed


def claim(results: Mapping[str, Result], near_misses: Json | None) -> str:
    """All that the gates show, and no more."""
    if not is_unchanged(results):
        return "No claim is made: the backbone was not shown to be unchanged."
    general, neighbours = results[FALSE_ACCEPTS.name].report, ", and were not measured"
    if near_misses:
        neighbours = (
            f": {near_misses['count']} of {near_misses['n']} near misses were diverted, "
            f"with an upper bound of {near_misses['upper95']:.1%}"
        )
    return (
        f"A request routed to the backbone gets bit-identical logits, and {general['errors']} of "
        f"{general['n']} general prompts were diverted to a skill, with an upper bound of "
        f"{general['error_upper95']:.2%} (95%) that holds for traffic like those prompts. "
        f"Neighbouring topics are the weak spot{neighbours}."
    )
