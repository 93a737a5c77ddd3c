"""What a report says beside its gates: findings that pass or fail nothing, but limit its claim."""

from cmfjax._io.files import Json
from cmfjax.cmf.status import Status
from cmfjax.gates.checks.quality_words import interval, metric_label
from cmfjax.gates.table import read_all
from cmfjax.teach.preflight.estimate import few_examples, repeated_examples

_FEW_A_LABEL = 20


def notes(report: Json) -> list[Json]:
    texts = {
        "Overrides": _overrides(report["gates"]),
        "Near misses": _near_misses(report["near_misses"]),
        "Other typing": _slices(report["slices"]),
        "Earlier general prompts": _no_longer_general(report["router"]["no_longer_general"]),
        "Few examples of a label": report["head"] and _starved(report["head"]),
        "Replacement": report["replacement"] and _replacement(report),
        "Few examples": few_examples(report["gates"]["g3_recall"]["n"]),
        "Repeats": repeated_examples(report["data"]["repeats"]),
        "Gate reuse": _reuse(report["gate_uses"]),
    }
    return [{"topic": topic, "text": text} for topic, text in texts.items() if text]


def _overrides(gates: Json) -> str | None:
    results = read_all(gates).values()
    found = [f"{k} = {v}" for r in results for k, v in r.gate.overrides(r.report).items()]
    if not found:
        return None
    return f"The gates were easier than by default: {', '.join(found)}. The file records that."


def _near_misses(measured: Json | None) -> str:
    if measured is None:
        return "Neighbouring topics are unmeasured. Pass --near-miss with prompts from them."
    counts = f"{measured['count']} of {measured['n']}"
    return f"{counts} held-out near misses reach the skill: {interval(measured)}."


def _slices(slices: Json) -> str | None:
    if not slices:
        return None
    rates = ", ".join(f"{name} {found['rate']:.2f}" for name, found in slices.items())
    count = next(iter(slices.values()))["n"]
    return f"Recall on {count} of the gate prompts, retyped, so no new trials: {rates}."


def _no_longer_general(count: int) -> str | None:
    if not count:
        return None
    return f"{count} that lie inside this skill's topic no longer fit the router."


def _starved(head: Json) -> str | None:
    if head["fewest_examples"] >= _FEW_A_LABEL:
        return None
    return (
        f"The rarest label has {head['fewest_examples']}. All of them fitted the head, so its "
        "confidence and thresholds come from cross-validation alone, and accuracy on any one "
        "label is unproven."
    )


def _replacement(report: Json) -> str:
    quality, change = report["gates"]["quality"], report["replacement"]
    outcome = "is retired" if Status.ACTIVE.holds(report) else "routes exactly as before"
    return (
        f"{change['replaces']} {outcome}. Its {metric_label(quality)} is "
        f"{interval(quality['previous'])}. Of {quality['n']} gate examples, {quality['better']} "
        f"got better, {len(change['worse'])} got worse, and {len(change['no_longer_routed'])} "
        "no longer reach the skill."
    )


def _reuse(uses: Json) -> str | None:
    reused = [f"{name} {use['uses']} times" for name, use in uses.items() if use["uses"] > 1]
    if not reused:
        return None
    return (
        f"These sets have now been used more than once: {', '.join(reused)}. The intervals assume "
        "one use, so if a result guided this run, gate on new prompts before a release."
    )
