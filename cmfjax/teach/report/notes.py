"""What a report says beside its gates: findings that pass or fail nothing, but limit its claim."""

from pathlib import Path

from cmfjax._io.files import Json
from cmfjax.cmf.status import Status
from cmfjax.data.authors import describe_authors, whose_agreement
from cmfjax.gates.checks.quality_words import central, interval, metric_label
from cmfjax.gates.checks.succession import describe_succession
from cmfjax.gates.table import read_all
from cmfjax.teach.preflight.estimate import few_examples, left_out, repeated_examples

_FEW_A_LABEL, _SHOWN = 20, 3


def notes(report: Json) -> list[Json]:
    texts = {
        "Overrides": _overrides(report["gates"]),
        "Who gave the answers": _authors(report),
        "Traffic": "traffic" in report and report["traffic"]["summary"],
        "Near misses": _near_misses(report["near_misses"]),
        "Other typing": _slices(report["slices"]),
        "Earlier general prompts": _no_longer_general(report["router"]["no_longer_general"]),
        "Few examples of a label": report["head"] and _starved(report["head"]),
        "Confused labels": _confused(report["gates"]["quality"].get("confusions", [])),
        "Probably mislabelled": report["head"] and _mislabelled(report["head"]),
        "Cheap baseline": _cheap(report["gates"]["quality"]),
        "Replacement": report["replacement"] and _replacement(report),
        "Few examples": few_examples(report["gates"]["g3_recall"]["n"]),
        "Left out": left_out(report["data"]["left_out"]),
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


def _authors(report: Json) -> str | None:
    train, gate = (report["data"]["sets"][name]["authors"] for name in ("train", "gate"))
    if {*train, *gate} == {"given"}:
        return None
    text = (
        f"Training: {describe_authors(train)}. The gate: {describe_authors(gate)}, so it measured "
        f"agreement with {whose_agreement(gate)}."
    )
    if grown := report["data"]["sets"].get("grown"):
        text += f" The versions are also compared on {describe_authors(grown['authors'])}."
    return text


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


def _confused(pairs: list[Json]) -> str | None:
    often = [pair for pair in pairs[:_SHOWN] if pair["count"] > 1]
    listed = ("{expected!r} taken for {answer!r} {count} times".format(**pair) for pair in often)
    return f"{'; '.join(listed)}." if often else None


def _mislabelled(head: Json) -> str | None:
    places = [f"{Path(r['file']).name} line {r['line']}" for r in head["mislabelled"][:_SHOWN]]
    if not places:
        return None
    return (
        f"The other examples speak clearly against the labels of {head['suspects']}, first "
        f"{', '.join(places)}. The report lists them."
    )


def _cheap(quality: Json) -> str | None:
    if (cheap := quality["baselines"].get("tfidf")) is None:
        return None
    if central(cheap) < central(quality["skill"]):
        return None
    return (
        f"TF-IDF with logistic regression scores {central(cheap):.3f}, and the skill "
        f"{central(quality['skill']):.3f} when pinned. For these answers alone, TF-IDF would do."
    )


def _replacement(report: Json) -> str:
    quality, change = report["gates"]["quality"], report["replacement"]
    outcome = "is retired" if Status.ACTIVE.holds(report) else "routes exactly as before"
    if "succession" in quality:
        return f"{change['replaces']} {outcome}. {describe_succession(quality['succession'])}"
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
